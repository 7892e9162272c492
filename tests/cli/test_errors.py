"""Bad input ends in one sentence, before anything is compiled."""

import jax
import pytest

from k3jax.cli.main import main
from tests.helpers import GOLDEN

MODEL = "golden/k3-text"
TUNE = f"train --config.init_from={MODEL} --config.model.lora_rank=4"
RL = "train --config=tiny_agent --config.rl."
CASES = {
    "train --config.stepz=3": "no config key stepz; did you mean steps?",
    "train --config.batch_size=3": "did you mean data.batch_size?",
    "train --config.steps=ten": "steps must be a whole number, not 'ten'",
    "train --config.steps": "needs a value",
    "train --config.steps=0": "steps must be positive",
    "train --config.optimizer.learning_rate=nan": "must be a number",
    "train --config.optimizer.learning_rate=1e30": "from 0 to 1",
    "train --config.model.layers=KXM": "letters K (KDA) and M (MLA)",
    "train --config.model.experts_per_token=9": "cannot exceed",
    "train --config.model.vocab_size=100": "tokenizer has 512 ids",
    "train --config.model.kernels=interpret": "needs model.kda_head_size=128",
    "train --steps=4": "as in --config.steps=100",
    "prepare other.jsonl --output=store --part=2/2": "--part must be like 3/16",
    "prepare other.jsonl --output=store --vocab_size=600": "add --tokenizer=bpe",
    "train --config=huge": "neither a file nor a preset (k3, k31,",
    "train --config=typo.py": "typo.py, line 4",
    "train --config=empty.txt": "with a get_config()",
    "train --config.data.train=empty.txt": "data set is empty",
    "train --config.data.eval=empty.txt": "data set is empty",
    "train --config.data.train=nowhere/*.txt": "No file matches",
    "train --config.data.train=other.jsonl": "only ['body']",
    "train --config.data.tokenizer=gpt2": "must be bytes, bpe",
    "train --config.data.batch_size=12 --config.mesh.data=8": "multiple of 8",
    "train --config.accumulation_steps=3": "must divide data.batch_size",
    "train --config.mesh.fsdp=3": "does not fit the 8 cpu device(s)",
    "train --config.mesh.fsdp=8 --config.model.width=100": "mesh.fsdp=8 does not divide the model",
    "train --config.mesh.tensor=8": "model.kda_heads is 4",
    "train --config.init_from=nowhere": "There is no folder nowhere",
    "train --workdir=empty.txt": "is a file",
    "train --workdir=.": "not a run folder but holds metrics.jsonl",
    "train --workdir=s3://bucket/run": "a local path or start with gs://",
    "prepare other.jsonl --output=store --tokenizer=bpe": "only ['body']",
    "prepare other.jsonl --output=store --tokenizer=bpe --vocab_size=300": "at least 512",
    "prepare other.jsonl --output=empty.txt --text_field=body": "empty.txt",
    "train --config=tiny_chat": "make it by `k3jax train --config=tiny`",
    f"{RL}tasks=nowhere": "There is no task in",
    f"{RL}tasks=sample:chess": "only sample:edit",
    f"{RL}harnesses=tools=vim": "tools must be shell or",
    f"{RL}group_size=1": "must be 2 or more",
    f"{RL}efforts=medium": "must be some of none, low",
    f"{RL}effort_limits=1,2": "a positive number for each",
    f"{RL}finished_fraction=2": "at most 1",
    f"{RL}teachers=chess=golden/k3-text": "No group would get the teacher for chess",
    f"{RL}teachers=nowhere": "There is no folder",
    f"{RL}judge_url=localhost": "must be a URL",
    "train --config=tiny_agent --config.data.batch_size=3 --config.mesh.data=8": "multiple of 8",
    "train --config.model.lora_rank=4": "name one by init_from",
    "train --config.model.packed_experts=true": "Packed experts cannot be trained",
    f"{TUNE} --config.model.lora_targets=q_proj": "matches none of dense.down, dense.gate,",
    f"{TUNE} --config.model.quantize_experts=true": "multiples of 32; this model has 20 and 12",
    "train --config.model.lora_targets=mla.*": "does nothing without model.lora_rank",
    f"export {MODEL} empty.txt/out": "empty.txt is a file",
    f"export {MODEL} .": "is not empty",
    f"export {MODEL} out --format=mxfp4": "multiples of 32",
    f"export {MODEL} out --mesh=experts=2": "as in expert=4,tensor=2",
    f"chat {MODEL}": "nor a folder with a tiktoken.model",
    "chat nowhere --top_p=2": "top_p must be",
    "generate nowhere": "There is no folder nowhere",
}


@pytest.fixture
def compilations():
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda: 1)()
    assert seen.pop()  # The listener does hear them.
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("command", CASES)
def test_bad_input(command, tmp_path, monkeypatch, capsys, compilations):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "golden").symlink_to(GOLDEN)
    (tmp_path / "metrics.jsonl").write_text("someone else's")
    (tmp_path / "other.jsonl").write_text('{"body": "text"}')
    (tmp_path / "typo.py").write_text(
        "import k3jax\ndef get_config():\n    config = k3jax.get_config()\n    config.stepz = 3\n"
    )
    assert main(command.split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert CASES[command] in line
    assert not compilations
    assert (tmp_path / "metrics.jsonl").read_text() == "someone else's"
