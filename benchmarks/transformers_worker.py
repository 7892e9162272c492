"""The PyTorch half of `transformers_peer.py`. Its interpreter need not have JAX.

It gives the folder's config random weights and saves them there. Then each line of its input names
one of its two functions, with the arguments, and it prints the result.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers


def loss_and_gradient_norm(model: Any, rows: list[list[int]]) -> list[float]:
    ids = torch.tensor(rows)
    model.train().zero_grad()
    logits = model(ids[:, :-1], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return [loss.item(), torch.nn.utils.get_total_norm(gradients).item()]


def generate(model: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    ids = torch.tensor(prompts)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False}
    with torch.inference_mode():
        return model.eval().generate(ids, use_cache=True, **options)[:, ids.shape[1] :].tolist()


def main(folder: Path) -> None:
    torch.manual_seed(0)
    released_layout = (folder / "config.json").read_text()
    model = transformers.KimiLinearForCausalLM(
        transformers.KimiLinearConfig.from_pretrained(folder)
    )
    model.save_pretrained(folder)
    (folder / "config.json").write_text(released_layout)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}", flush=True)
    functions: dict[str, Any] = {x.__name__: x for x in (loss_and_gradient_norm, generate)}
    for name, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(functions[name](model, *arguments)), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
