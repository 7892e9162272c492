"""Images and sparse layers in the engine, against whole passes of the model."""

import jax
import numpy as np
import PIL.Image
import pytest

import k3jax
from tests.helpers import toy_model
from tests.inference.toy_engine import BLOCK, CONTEXT, SIZES, ids

IMAGE = 0
PARTS = {"layers": "KS", "experts": 0, "index_topk": 6, "index_heads": 2, "index_head_size": 8}
PARTS |= {"vision_layers": 1, "vision_width": 16, "vision_head_size": 8, "patch_size": 2}


@pytest.fixture(scope="module")
def model():
    return toy_model(**PARTS, image_id=IMAGE)


@pytest.fixture(scope="module")
def engine():
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[:2], tensor=2)):
        return k3jax.Engine(toy_model(**PARTS, image_id=IMAGE), slots=2, speculate="ngram", **SIZES)


def picture(seed):
    """Of 21 tokens, so that every chunk of 16 cuts through it."""
    return PIL.Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(12, 27, 3), dtype=np.uint8)
    )


def ask(engine, model, prompt, images, **options):
    request = k3jax.Request(
        prompt, images=images, max_new_tokens=8, logit_bias={IMAGE: -100}, **options
    )
    [done] = engine.generate([request])
    filler = [1] * (CONTEXT - len(done.tokens))
    logprobs = jax.nn.log_softmax(model([prompt + done.ids + filler], images=[images])[0])
    want = np.asarray(logprobs)[np.arange(8) + done.prompt_length - 1, done.ids]
    np.testing.assert_allclose([score.logprob for score in done.scores], want, atol=2e-4)
    return done


def test_pictures_of_one_size_share_only_what_comes_before_them(engine, model):
    prompt = [*ids(10), IMAGE, *ids(5, 1)]
    first, other, again = (
        ask(engine, model, prompt, [picture(x)], turn_ends=[10]) for x in (0, 1, 0)
    )
    assert first.prompt_length == 36 and first.scores != other.scores
    assert [x.cached_tokens for x in (first, other, again)] == [0, 2 * BLOCK, 32]


def test_an_image_inside_a_hit_is_not_encoded_again(engine, model, monkeypatch):
    prompt, encoder = [*ids(3, 2), IMAGE, *ids(6, 3)], engine.runner.images
    first = ask(engine, model, prompt, [picture(2)])
    encoder.set_weights(encoder._model)  # Forgets the image's tokens, but not the prefix.
    before = encoder.encoded
    second = ask(engine, model, [*prompt, *first.ids, IMAGE, 5], [picture(2), picture(3)])
    assert second.cached_tokens == 36 and encoder.encoded == before + 1


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([1, 2], "0 image placeholder"),
        ([1, IMAGE], "cannot end with"),
        ([IMAGE, *ids(75)], "context"),
    ],
)
def test_a_bad_request_with_an_image_is_refused(engine, prompt, message):
    with pytest.raises(ValueError, match=message):
        engine.submit(k3jax.Request(prompt, images=[picture(0)], max_new_tokens=4))
