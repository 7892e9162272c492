"""The PyTorch half of `cpu_model.py`. It runs alone, in an interpreter that need not have JAX.

It gives the folder's config random weights and saves them there. Then, for each line of token ids
on its input, it runs forward and backward and prints the loss and the gradient's norm.
"""

import json
import sys
from pathlib import Path

import torch
import transformers


def main(folder: Path) -> None:
    torch.manual_seed(0)
    released_layout = (folder / "config.json").read_text()
    config = transformers.KimiLinearConfig.from_pretrained(folder)
    model = transformers.KimiLinearForCausalLM(config).train()
    model.save_pretrained(folder)
    (folder / "config.json").write_text(released_layout)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}", flush=True)
    for line in sys.stdin:
        ids = torch.tensor(json.loads(line))
        model.zero_grad()
        logits = model(ids[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        print(json.dumps([loss.item(), norm.item()]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
