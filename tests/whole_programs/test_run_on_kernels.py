"""The main job, from text to a served answer, through each chip's kernels in the interpreter."""

import numpy as np
import pytest

import k3jax
from benchmarks.serving.servers import started
from k3jax.training.metrics import read_metrics

pytestmark = [pytest.mark.slow, pytest.mark.ci]

STEPS = 20
NARROW = {
    "width": 128,
    "layers": "KKM",
    "kda_heads": 1,
    "kda_head_size": 128,
    "mla_heads": 1,
    "key_size": 128,
    "shared_key_size": 64,
    "value_size": 128,
    "experts": 4,
    "expert_width": 128,
    "dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Trains `small`, made narrow and shallow, on the sample corpus."""
    folder = tmp_path_factory.mktemp("runs")

    def train(kernels):
        if not (folder / kernels).exists():
            config = k3jax.get_config("small")
            config.model.update(NARROW, dense_hidden=256, expert_hidden=128, kernels=kernels)
            config.model.update(experts_per_token=2, query_rank=64, kv_rank=128)
            config.data.update(tokenizer="bytes", batch_size=8, sequence_length=128)
            config.update(steps=STEPS, log_every=1, accumulation_steps=1)
            config.optimizer.learning_rate = 0.01
            config.eval.max_tokens = 1024
            k3jax.train(config, folder / kernels)
        return folder / kernels

    return train


def losses(run):
    return np.array([x["loss"] for x in read_metrics(run / "metrics.jsonl") if "loss" in x])


@pytest.mark.parametrize("kernels", ["interpret_gpu", "interpret"])
def test_twenty_steps_on_the_kernels_have_xlas_losses(train, kernels):
    got, want = losses(train(kernels)), losses(train("xla"))
    assert len(want) == STEPS and want[-1] < want[0] - 2
    assert 0 < np.abs(got - want).max() < 0.02  # Equal losses would mean that no kernel had run.


def test_the_server_answers_from_that_run(train):
    run = train("interpret_gpu")
    tokenizer, flags = k3jax.load_tokenizer(run), ["--slots=1", "--prefill_chunk=48"]
    prompt = "To be, or not to"
    [want] = k3jax.generate(k3jax.load(run, "float32"), [tokenizer.encode(prompt)], 12)
    with started(f"--model={run}", "--dtype=float32", "--kernels=xla", *flags) as server:
        client = server.wait().client()
        answer = client.completions.create(
            model=run.name, prompt=prompt, max_tokens=12, temperature=0
        )
        assert "KDA xla (model.kernels=xla)" in server.output()
    assert answer.choices[0].text == tokenizer.decode(want)
