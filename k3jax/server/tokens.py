"""The tokenizer's routes, as vLLM has them. lm-evaluation-harness needs them to score texts."""

from typing import Annotated

import numpy as np

from k3jax.errors import UserError
from k3jax.model.images import expand
from k3jax.server.bodies import Body
from k3jax.server.config import Served
from k3jax.server.conversation import Conversation
from k3jax.server.fields import Json, TokenIds, must
from k3jax.text.tokenizer import Tokenizer


class TokenizeBody(Body):
    prompt: Annotated[str, must("be the text to tokenize")]


class DetokenizeBody(Body):
    tokens: TokenIds


def _tokenizer(served: Served) -> Tokenizer:
    if served.tokenizer is None:
        raise UserError("This model has no tokenizer.")
    return served.tokenizer


def tokenizer_info(served: Served) -> Json:
    tokenizer = _tokenizer(served)
    ids = {"eos_token": tokenizer.eos_id, "pad_token": tokenizer.pad_id}
    return {name: tokenizer.decode([token]) for name, token in ids.items()}


def tokenize(body: Json, served: Served) -> Json:
    """Clients learn the id of `eos_token` by sending its spelling. Any other text stays text."""
    if body.get("messages") is None:
        text = TokenizeBody.read(body, served).prompt
        ids = _tokenizer(served).encode(text, text in tokenizer_info(served).values())
    else:
        conversation = Conversation(body, served)
        ids = conversation.prompt
        if served.model:  # An image's placeholder is repeated for each of its tokens.
            repeats = expand(np.array(ids), conversation.images, served.model).repeats
            ids = np.repeat(ids, repeats).tolist()
    return {"tokens": ids, "count": len(ids), "max_model_len": served.context}


def detokenize(body: Json, served: Served) -> Json:
    return {"prompt": _tokenizer(served).decode(DetokenizeBody.read(body, served).tokens)}
