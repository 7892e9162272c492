"""`k3jax eval --tasks`, against plain calls of the model."""

import json
import math

import numpy as np
import pytest

import k3jax
from k3jax.cli.main import main
from k3jax.text.tokenizer import byte_tokenizer
from tests.helpers import toy_model

pytestmark = pytest.mark.slow

BYTES = byte_tokenizer()
QUESTIONS, CHOICES = ["One?", "Two, é?", "Three?", "Four?"], ["yes", "now", "red"]


def test_each_kind_of_task_gets_the_models_own_scores(tmp_path, monkeypatch, capsys):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    pytest.importorskip("lm_eval", reason="see docs/contributing.md")
    model = toy_model(vocab_size=512, layers="KM")
    model.head[...] = model.head[...] * (abs(np.arange(512) - 109) < 13)  # It writes letters.
    k3jax.save(model, tmp_path / "toy", tokenizer=BYTES, dtype="float32")

    prompts = list(map(BYTES.encode, QUESTIONS))
    endings = [BYTES.encode(f" {x}") for x in CHOICES]
    scores = k3jax.log_likelihood(model, [x for x in prompts for _ in endings], endings * 4)
    labels = scores.reshape(4, 3).argmax(1) + np.array([0, 0, 0, 1])
    texts = list(map(BYTES.decode, k3jax.generate(model, prompts, 8)))
    stop = texts[0][3]
    assert all(map(str.isalpha, texts))
    answers = [*(x.partition(stop)[0] for x in texts[:2]), "wrong", "wrong"]
    rows = zip(QUESTIONS, (labels % 3).tolist(), answers, strict=True)
    lines = (json.dumps({"q": q, "label": label, "a": answer}) for q, label, answer in rows)
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": CHOICES}
        | {"doc_to_target": "label", "metric_list": [{"metric": "acc"}]},
        "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"}
        | {"metric_list": [{"metric": "bits_per_byte"}]},
        "write": {"output_type": "generate_until", "doc_to_target": "a"}
        | {"generation_kwargs": {"until": [stop], "max_gen_toks": 8, "do_sample": False}}
        | {
            "metric_list": [
                {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}
            ]
        },
    }
    data = {"dataset_path": "json", "test_split": "test", "doc_to_text": "q"}
    data["dataset_kwargs"] = {"data_files": {"test": str(tmp_path / "data.jsonl")}}
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": f"own_{name}"} | data | task))

    flags = [f"--include_path={tmp_path}", "--context=64", "--json"]
    assert (
        main(["eval", str(tmp_path / "toy"), "--tasks=own_choose,own_read,own_write", *flags]) == 0
    )
    got = json.loads(capsys.readouterr().out)["tasks"]
    nats = -k3jax.log_likelihood(model, [[BYTES.eos_id]] * 4, prompts).sum()
    assert got["own_read"]["bits_per_byte"] == pytest.approx(
        nats / math.log(2) / sum(map(len, prompts)), 1e-4
    )
    assert (got["own_choose"]["acc"], got["own_write"]["exact_match"]) == (0.75, 0.5)
