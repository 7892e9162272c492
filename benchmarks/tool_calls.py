"""How often a run of `tiny_chat` answers held-out requests with the right call, unconstrained."""

import argparse
import json
import random
from typing import Any

import k3jax
from k3jax.data.synthetic import TOOLS, draw_request
from k3jax.model.model import Model
from k3jax.text.tokenizer import Tokenizer

SETTINGS: dict[str, dict[str, Any]] = {
    "thinking, tools declared": {"tools": TOOLS},
    "thinking": {},
    "instruct, tools declared": {"tools": TOOLS, "thinking": False},
    "instruct": {"thinking": False},
}


def score(
    model: Model, tokenizer: Tokenizer, count: int, temperature: float, **options: Any
) -> tuple[float, float]:
    """The shares of replies that are well formed, and that are also exactly the right call."""
    rng = random.Random(1)
    requests = [draw_request(rng, held_out=True) for _ in range(count)]
    chats = [[{"role": "user", "content": text}] for text, _, _ in requests]
    prompts = [tokenizer.encode_chat(chat, **options) for chat in chats]
    replies = k3jax.generate(model, prompts, 256, temperature, seed=0)
    formed = right = 0
    for (_, *wanted), chat, prompt, reply in zip(requests, chats, prompts, replies, strict=True):
        message = tokenizer.parse_reply(reply, options.get("thinking", True))
        # The parser forgives; a well-formed turn is one that renders back to the same ids.
        again = tokenizer.encode_chat([*chat, message], add_generation_prompt=False, **options)
        if again == prompt + reply:
            functions = [call["function"] for call in message.get("tool_calls", [])]
            formed += 1
            right += [[x["name"], json.loads(x["arguments"])] for x in functions] == [wanted]
    return formed / count, right / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", default="runs/tiny_chat")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--temperature", type=float, default=0.0)
    options = parser.parse_args()
    model, tokenizer = k3jax.load(options.run, "float32"), k3jax.load_tokenizer(options.run)
    print("| Prompt | Well formed | Right call |\n|---|---|---|")
    for name, setting in SETTINGS.items():
        formed, right = score(model, tokenizer, options.count, options.temperature, **setting)
        print(f"| {name} | {formed:.1%} | {right:.1%} |", flush=True)


if __name__ == "__main__":
    main()
