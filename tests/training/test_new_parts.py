"""Training with a vision tower and with indexers: what learns, what stays, and what is stored."""

import base64
import json
import shutil

import jax
import numpy as np
import PIL.Image
import pytest
from safetensors.numpy import save_file

import k3jax
from k3jax.data.packing import ImagesInRows, PackedConversations
from k3jax.data.prepare import prepare
from k3jax.data.store import open_store
from k3jax.model.trees import named_leaves
from k3jax.text.tokenizer import byte_tokenizer
from k3jax.training.metrics import read_metrics
from k3jax.training.new_run import initial_model_config
from k3jax.training.presets import freeze
from tests.helpers import GOLDEN, bits, config_in, tensors_in, toy_model

SIZES = {"vocab_size": 512, "layers": "MM", "experts": 0}
TOWER = {"vision_layers": 1, "vision_width": 16, "vision_head_size": 8, "patch_size": 2}
TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has a model, and conversations whose pictures are of many sizes, by path and by data URL."""
    folder, rng, lines = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0), []
    model = toy_model(**SIZES, **TOWER, image_id=TOKENIZER.image_id)
    k3jax.save(model, folder / "model", tokenizer=TOKENIZER)
    for number in range(12):
        file = folder / f"{number}.png"
        PIL.Image.fromarray(rng.integers(256, size=(5 + number, 30, 3), dtype=np.uint8)).save(file)
        url = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
        parts = [{"type": "image_url", "image_url": {"url": url if number % 2 else file.name}}]
        parts += [{"type": "text", "text": "<|kimi_image_placeholder|>"[: 26 * (number == 3)]}]
        messages = [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": f"{number}"},
        ]
        lines.append(json.dumps({"messages": messages}) + "\n")
    (folder / "chats.jsonl").write_text("".join(lines))
    (folder / "text.txt").write_text("Nothing to see here. " * 99)
    return folder


def tuning(folder, data, **changes):
    config = k3jax.get_config()
    settings = {"steps": 3, "log_every": 1, "init_from": str(folder / "model"), "data.holdout": 0}
    settings |= {
        "data.train": str(folder / data),
        "data.batch_size": 2,
        "data.sequence_length": 256,
    }
    config.update_from_flattened_dict(settings | {"optimizer.weight_decay": 0.1} | changes)
    return config


def changed(folder, model):
    before = named_leaves(k3jax.load(folder / "model", "float32"))
    after = named_leaves(model)
    return {
        name for name, x in before.items() if name in after and not np.array_equal(x, after[name])
    }


def test_images_on_a_mesh_give_the_loss_of_plain_calls_and_resume_exactly(folder, tmp_path):
    config = tuning(folder, "chats.jsonl", **{"data.eval": str(folder / "chats.jsonl")})
    config.mesh.update(data=1, fsdp=2, context=2, tensor=2)
    whole = k3jax.train(config, tmp_path / "whole")
    assert changed(folder, whole.model) >= {k for k in named_leaves(whole.model) if "vision." in k}
    for config.stop_at in (1, None):
        resumed = k3jax.train(config, tmp_path / "resumed")
    assert bits(jax.device_get(named_leaves(resumed.model))) == bits(
        jax.device_get(named_leaves(whole.model))
    )

    model, losses = k3jax.load(tmp_path / "whole"), []
    for number, line in enumerate((folder / "chats.jsonl").read_text().splitlines()):
        prompt = f"<|media_begin|>image 30x{5 + number}<|media_content|><|media_pad|><|media_end|>"
        options = {"thinking": False, "image_prompts": lambda _, prompt=prompt: prompt}
        ids, is_trained = TOKENIZER.encode_for_training(json.loads(line)["messages"], **options)
        added = 8 * -(-(5 + number) // 4) - 1
        row = ids + [0] * (256 - added - len(ids))
        logprobs = np.asarray(jax.nn.log_softmax(model([row], images=[[folder / f"{number}.png"]])))
        losses += [-logprobs[0, at + added - 1, ids[at]] for at in np.flatnonzero(is_trained)]
    assert whole.eval_loss == pytest.approx(np.mean(losses), abs=1e-4)


def test_the_projector_can_learn_under_a_frozen_tower(folder, tmp_path):
    result = k3jax.train(tuning(folder, "chats.jsonl", **{"model.tower": "projector"}), tmp_path)
    learnt = {name for name in changed(folder, result.model) if name.startswith("vision.")}
    assert learnt == {f"vision.projector.{name}" for name in ("up", "down", "norm")}


def test_a_warm_up_makes_a_model_sparse_and_tuning_then_keeps_its_indexers(folder, tmp_path):
    settings = {"model.indexer": "warm_up", "model.layers": "MS", "model.index_topk": 8, "steps": 8}
    settings["optimizer.learning_rate"] = 0.02
    k3jax.train(tuning(folder, "text.txt", **settings), tmp_path / "warm")
    losses = [
        x["index_loss"] for x in read_metrics(tmp_path / "warm" / "metrics.jsonl") if "loss" in x
    ]
    assert losses[-1] < 0.9 * losses[0]
    k3jax.save(k3jax.load(tmp_path / "warm"), tmp_path / "sparse")
    dense, sparse = bits(tensors_in(folder / "model")), bits(tensors_in(tmp_path / "sparse"))
    assert {k: x for k, x in sparse.items() if ".layers.1.self_attn.indexer." not in k} == dense
    assert config_in(tmp_path / "sparse")["model_type"] == "kimi_k31"

    tuned = k3jax.train(
        tuning(folder, "text.txt", init_from=str(tmp_path / "sparse")), tmp_path / "run"
    )
    assert (tuned.model.config.layers, tuned.model.config.index_topk) == ("MS", 8)
    k3jax.save(tuned.model, tmp_path / "tuned")
    kept = {k for k, x in bits(tensors_in(tmp_path / "tuned")).items() if x == sparse[k]}
    assert kept >= {k for k in sparse if ".indexer." in k or not k.startswith("language_model.")}
    assert "language_model.model.layers.1.self_attn.o_proj.weight" not in kept
    hi = [{"role": "user", "content": "Hi"}]
    tokenizer = k3jax.load_tokenizer(tmp_path / "tuned")
    assert "effort=medium" in tokenizer.decode(tokenizer.encode_chat(hi, thinking_effort="medium"))


@pytest.mark.parametrize(
    ("source", "lora_rank", "indexer"),
    [(None, None, "trained"), ("k31-sparse", None, "frozen"), ("k31-sparse", 2, "frozen")],
)
def test_only_pre_training_trains_the_indexer_by_default(source, lora_rank, indexer):
    settings = {"model": {"layers": "KS", "lora_rank": lora_rank, "vocab_size": 64}}
    model = initial_model_config(freeze(settings | {"init_from": source and str(GOLDEN / source)}))
    assert model.indexer == indexer
    names = named_leaves(jax.eval_shape(lambda: k3jax.create_model(model)))
    assert not [name for name in names if "lora" in name and "indexer" in name]


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        ("chats.jsonl", {"init_from": None}, "has images, but the model has no vision tower"),
        ("text.txt", {"model.tower": "trained"}, "training data has no image"),
        ("chats.jsonl", {"model.tower": "trained", "model.lora_rank": 2}, "LoRA trains only"),
        (
            "text.txt",
            {"init_from": str(GOLDEN / "k3-text"), "model.vision_layers": 1, "model.lora_rank": 2},
            "would not train",
        ),
        ("text.txt", {"model.indexer": "trained"}, "have no S"),
        (
            "text.txt",
            {"model.indexer": "warm_up", "model.layers": "KS"},
            "only turn an M into an S",
        ),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(folder, tmp_path, data, changes, message):
    with pytest.raises(ValueError, match=message):
        k3jax.train(tuning(folder, data, **changes), tmp_path)


def test_a_store_holds_its_images_and_knows_when_they_change(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "data")
    arguments = ([tmp_path / "data" / "chats.jsonl"], str(tmp_path / "store"), TOKENIZER)
    for _ in range(2):
        prepare(*arguments)
    shutil.copy(folder / "1.png", tmp_path / "data" / "0.png")
    with pytest.raises(ValueError, match="already holds a token store"):
        prepare(*arguments)
    (tmp_path / "data" / "2.png").write_bytes((folder / "2.png").read_bytes()[:99])
    with pytest.raises(ValueError, match=r"chats.jsonl.* 3: The image 2.png is damaged"):
        prepare(arguments[0], str(tmp_path / "other"), TOKENIZER)
    shutil.rmtree(tmp_path / "data")
    store = open_store(arguments[1])
    ends, images = (
        np.asarray(store.ends),
        ImagesInRows(store.images, k3jax.ModelConfig(**TOWER, image_id=TOKENIZER.image_id)),
    )
    [row] = PackedConversations(store.tokens, np.append(0, ends[:-1]), ends, 4096, images)
    np.testing.assert_array_equal(
        row["image_places"][:, 2] > 0, row["tokens"] == TOKENIZER.image_id
    )
    assert row["image_pixels"].sum() == sum(np.sum(PIL.Image.open(x)) for x in folder.glob("*.png"))


def test_an_earlier_export_with_no_vision_tensors_still_opens(tmp_path):
    shutil.copy(GOLDEN / "k3-vision" / "config.json", tmp_path)
    text = {k: x for k, x in tensors_in(GOLDEN / "k3-vision").items() if k.startswith("language_")}
    save_file(text, tmp_path / "model.safetensors")
    k3jax.save(k3jax.load(tmp_path), tmp_path / "again")
    assert bits(tensors_in(tmp_path / "again")) == bits(text)
