"""`serve.py`, but the model writes what a prompt's script tells it to.

A model with random weights never chooses to call a tool, nor writes text that survives decoding.
Here only its choice of token is forced. The engine, its cache and its grammars run as ever, and a
prompt with no script is served as it would be by `serve.py`.
"""

import json
import sys

import numpy as np

from k3jax.cli.main import main
from k3jax.inference.generation import Generation
from k3jax.text.tokenizer import byte_tokenizer

TOKENIZER = byte_tokenizer()
CUE, TURN = "Script: ", '<|open|>message role="assistant"<|sep|>'
own_params = Generation.sampling_params


def scripted_ids(prompt):
    text = TOKENIZER.decode(prompt) if max(prompt) < TOKENIZER.vocab_size else ""
    if CUE not in text:
        return []
    turns, end = json.JSONDecoder().raw_decode(rest := text.rpartition(CUE)[2])
    turn = turns[min(rest[end:].count(TURN), len(turns)) - 1] | {"role": "assistant"}
    ids, is_written = TOKENIZER.encode_for_training([turn], thinking=text.endswith("think<|sep|>"))
    return ids[is_written.index(True) :]


def sampling_params(self, row):
    params = own_params(self, row)
    if not hasattr(self, "script"):
        self.script = scripted_ids(self.request.prompt)
    if not (coming := self.script[len(self.ids) :][: 1 + len(row.drafts)]):
        return params
    masks = [np.packbits(np.arange(512) == x, bitorder="little").view(np.int32) for x in coming]
    return params._replace(masks=masks)


if __name__ == "__main__":
    Generation.sampling_params = sampling_params
    sys.exit(main(["serve", *sys.argv[1:]]))
