"""Runs an exported model in transformers, in an interpreter that need not have JAX."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

folder = Path(sys.argv[1])
model, report = transformers.KimiLinearForCausalLM.from_pretrained(
    folder / "model", dtype=torch.float32, output_loading_info=True
)
assert not any(report.values()), report
with torch.no_grad():
    logits = model(torch.from_numpy(np.load(folder / "ids.npy")), use_cache=False).logits
np.save(folder / "logits.npy", logits.numpy())
