"""Fine-tuning on conversations, from a Hugging Face folder to an export."""

import io
import json
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import k3jax
from benchmarks.tool_calls import SETTINGS, score
from k3jax.checkpoints.conversion import convert
from k3jax.cli.main import main
from k3jax.model.quantization import as_mxfp4
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.model.weights import trained_leaves
from k3jax.text.tokenizer import byte_tokenizer
from k3jax.training.step import loss_and_gradients
from tests.helpers import (
    ROOT,
    assert_trees_close,
    bits,
    config_in,
    tensors_in,
    toy_batch,
    toy_model,
)
from tests.training.workspace import records

SIZES = {"layers": "KM", "expert_width": 32, "expert_hidden": 64}
BYTES = byte_tokenizer()
CHATS = [
    [{"role": "user", "content": "Hi" + "!" * n}, {"role": "assistant", "content": "Yo"}]
    for n in (0, 1, 2, 3, 30, 400)
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A packed model with a tokenizer, and a config that fine-tunes it."""
    path = tmp_path_factory.mktemp("job")
    k3jax.save(toy_model(vocab_size=512, **SIZES), path / "base", tokenizer=BYTES, packed=True)
    described = config_in(path / "base") | {"max_position_embeddings": 77}
    (path / "base" / "config.json").write_text(json.dumps(described))
    (path / "chat.jsonl").write_text("".join(json.dumps({"messages": x}) + "\n" for x in CHATS))
    data = {
        "train": path / "chat.jsonl",
        "thinking": False,
        "batch_size": 8,
        "sequence_length": 192,
    }
    return {
        "steps": 6,
        "log_every": 1,
        "init_from": path / "base",
        "data": data,
        "optimizer": {"learning_rate": 0.02},
        "mesh": {"data": 2, "fsdp": 2, "expert": 2},
    }


def loss_of_each_alone(model):
    ids, masks = zip(
        *(BYTES.encode_for_training(x, thinking=False) for x in CHATS[:-1]), strict=True
    )
    ids, masks = (np.array([[*x, *[0] * (128 - len(x))] for x in each]) for each in (ids, masks))
    logits = jax.device_get(model(ids))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
    return np.average(losses, weights=masks[:, 1:])


def test_lora_from_a_packed_model_to_a_merged_export(job, tmp_path):
    base = shutil.copytree(job["init_from"], tmp_path / "base")
    model = {"lora_rank": 4, "lora_targets": ("mla.*", "moe.shared.up")}
    config = job | {"model": model, "init_from": base}
    config["data"] = job["data"] | {"eval": job["data"]["train"]}
    result = k3jax.train(config, tmp_path / "whole")
    log = (tmp_path / "whole" / "train.log").read_text()
    assert "Left out 1 of 6 training conversations as too long" in log
    assert result.model.config.packed_experts
    assert result.eval_loss < loss_of_each_alone(k3jax.load(base, jnp.float32)) - 0.5
    merged = k3jax.load(tmp_path / "whole", jnp.float32)
    assert result.eval_loss == pytest.approx(loss_of_each_alone(merged), abs=1e-4)
    assert main(["export", f"{tmp_path}/whole", f"{tmp_path}/adapter", "--adapter"]) == 0
    adapted = k3jax.load(tmp_path / "adapter", jnp.float32)
    assert adapted.config == merged.config
    assert_trees_close(jax.tree.leaves(adapted), jax.tree.leaves(merged), 1e-6)

    # The frozen weights of an attempt that reached no checkpoint are replaced.
    shutil.copytree(tmp_path / "whole", tmp_path / "broken", ignore=lambda *_: ["checkpoints"])
    shutil.rmtree(tmp_path / "broken" / "frozen" / "0" / "model")
    k3jax.train(config | {"stop_at": 3}, tmp_path / "broken")
    shutil.rmtree(base)
    resumed = k3jax.train(config, tmp_path / "broken")
    assert_trees_close(resumed.model.stack.mla.lora, result.model.stack.mla.lora, 0)
    assert records(tmp_path / "broken")[4:] == records(tmp_path / "whole")[4:]

    k3jax.save(result.model, tmp_path / "saved")
    assert main(["export", str(tmp_path / "whole"), str(tmp_path / "exported")]) == 0
    before, after = (bits(tensors_in(x)) for x in (job["init_from"], tmp_path / "exported"))
    assert bits(tensors_in(tmp_path / "saved")) == after and after.keys() == before.keys()
    changed = {name.removeprefix("model.layers.") for name in after if after[name] != before[name]}
    matrices = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "g_proj", "o_proj")
    assert changed == {
        *(f"1.self_attn.{name}.weight" for name in matrices),
        "1.block_sparse_moe.shared_experts.up_proj.weight",
    }
    assert config_in(tmp_path / "exported")["max_position_embeddings"] == 77
    assert 258 in config_in(tmp_path / "exported")["eos_token_id"]
    assert k3jax.load_tokenizer(tmp_path / "exported").fingerprint == BYTES.fingerprint


def test_quantised_training_exports_the_weights_that_it_used_and_then_chats(
    job, tmp_path, monkeypatch, capsys
):
    config = job | {"steps": 60, "model": {"quantize_experts": True}, "mesh": {}}
    trained = k3jax.train(config, tmp_path / "run").model
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "exported")]) == 0
    exported, loaded, start = (
        named_leaves(k3jax.load(folder, jnp.float32, packed=False).stack.moe.body.experts)
        for folder in (tmp_path / "exported", tmp_path / "run", job["init_from"])
    )
    assert_trees_close(loaded, exported, 0)
    for name, weights in named_leaves(jax.device_get(trained.stack.moe.body.experts)).items():
        np.testing.assert_array_equal(exported[name], jax.jit(as_mxfp4)(weights))
        assert (exported[name] != weights).any() and (exported[name] != start[name]).any()

    monkeypatch.setattr("sys.stdin", io.StringIO("\nHi!\r\n"))
    capsys.readouterr()
    options = ["--temperature=0", "--max_new_tokens=30"]
    assert main(["chat", str(tmp_path / "run"), *options]) == 0
    assert capsys.readouterr().out.endswith("user: Hi!\nassistant: Yo\n")


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param({"data": 2, "fsdp": 2, "tensor": 2}, marks=pytest.mark.slow),
        pytest.param({"expert": 2, "context": 2, "tensor": 2}, marks=pytest.mark.slow),
    ],
)
def test_loras_gradients_are_those_of_the_merged_matrices(sizes):
    plain = toy_model(**SIZES)
    batches = jax.tree.map(lambda x: x.reshape(2, 4, -1), toy_batch())
    config = k3jax.ModelConfig(**vars(plain.config) | {"lora_rank": 4, "lora_alpha": 8})
    rng = np.random.default_rng(0)
    with jax.set_mesh(k3jax.make_mesh(**sizes)):
        model = convert(toy_model(**SIZES), config, "float32")
        ups = {k: x for k, x in trained_leaves(model, config).items() if k.endswith(".up")}
        assert not any(np.asarray(x).any() for x in ups.values())
        drawn = {k: np.float32(0.03 * rng.normal(size=x.shape)) for k, x in ups.items()}
        model = with_leaves(
            model, {k: jax.device_put(drawn[k], x.sharding) for k, x in ups.items()}
        )
        loss, gradients, *_ = jax.device_get(jax.jit(loss_and_gradients)(model, batches))

    factors, weights = jax.device_get((named_leaves(model), named_leaves(plain)))
    bodies = {k.removesuffix(".up"): k.removesuffix(".up").replace("lora", "body") for k in ups}
    changes = {body: 2 * factors[f"{k}.down"] @ factors[f"{k}.up"] for k, body in bodies.items()}
    merged = with_leaves(plain, {name: weights[name] + x for name, x in changes.items()})
    want_loss, full, *_ = jax.device_get(jax.jit(loss_and_gradients)(merged, batches))
    want = {f"{k}.down": 2 * full[body] @ factors[f"{k}.up"].mT for k, body in bodies.items()}
    want |= {f"{k}.up": 2 * factors[f"{k}.down"].mT @ full[body] for k, body in bodies.items()}
    assert loss == pytest.approx(want_loss, abs=1e-5)
    assert_trees_close(gradients, want, 1e-3)


@pytest.mark.slow
def test_tiny_chat_learns_to_call_its_tools(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "XLA_FLAGS"}
    for preset in ("tiny", "tiny_chat"):
        command = [sys.executable, ROOT / "train.py", f"--config={preset}"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    run = tmp_path / "runs" / "tiny_chat"
    model, tokenizer = k3jax.load(run, jnp.float32), k3jax.load_tokenizer(run)
    for setting in SETTINGS.values():
        assert score(model, tokenizer, 50, 0.0, **setting)[1] >= 0.9
