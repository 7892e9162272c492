"""Runs our adapter in PEFT, and then makes and runs one of PEFT's own. It needs no JAX."""

import sys
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

folder, base = Path(sys.argv[1]), sys.argv[2]
warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword)")


def load_base():
    return transformers.KimiLinearForCausalLM.from_pretrained(base, dtype=torch.float32)


def save_logits(model, name):
    with torch.no_grad():
        logits = model(torch.from_numpy(np.load(folder / "ids.npy")), use_cache=False).logits
    np.save(folder / f"{name}.npy", logits.numpy())


save_logits(peft.PeftModel.from_pretrained(load_base(), folder / "ours"), "ours")

torch.manual_seed(0)
config = peft.LoraConfig(
    r=2,
    lora_alpha=1,
    use_rslora=True,
    init_lora_weights=False,
    target_modules=r".*\.[013]\.(self_attn\.(.*_proj.*)|mlp\.(shared_experts\.)?(gate|up)_proj)",
    rank_pattern={"o_proj": 3},
    alpha_pattern={"f_a_proj": 2},
)
theirs = peft.get_peft_model(load_base(), config).eval()
theirs.save_pretrained(folder / "theirs")
save_logits(theirs, "theirs")
