"""The manual says what the code does."""

import dataclasses
import json
import re
import shlex

import pytest

import k3jax
from k3jax.cli.flags import make_parser
from k3jax.settings import flatten
from k3jax.training.config import TrainConfig
from tests.helpers import ROOT, TOY

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
DEFAULTS = flatten(dataclasses.asdict(TrainConfig()))
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(path):
    if path.suffix != ".ipynb":
        return path.read_text()
    return "\n".join("".join(cell["source"]) for cell in json.loads(path.read_text())["cells"])


def test_the_readmes_example_runs(tmp_path, monkeypatch, capsys):
    """As it is written, with the preset made smaller."""
    config = k3jax.get_config("tiny")
    config.model.update(TOY | {"vocab_size": None, "layers": "KM"})
    config.steps, config.eval.max_tokens, config.data.sequence_length = 2, 64, 16
    monkeypatch.setattr("k3jax.configs.tiny.get_config", lambda: config)
    monkeypatch.chdir(tmp_path)
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    exec(example, names := {})
    assert str(list(names["logits"].shape)) in example
    assert (
        names["new_ids"] and names["tokenizer"].decode(names["new_ids"]) in capsys.readouterr().out
    )


def test_the_config_reference_has_every_key_with_its_default():
    rows = re.findall(r"^\| `(\S+)` \| `([^`]+)` \|", (ROOT / "docs/config.md").read_text(), re.M)
    assert dict(rows) == {key: repr(value) for key, value in DEFAULTS.items()}


def test_every_config_key_that_is_named_exists():
    sections = "|".join({key.partition(".")[0] for key in DEFAULTS if "." in key})
    named = set()
    for text in map(prose, PAGES + NOTEBOOKS):
        named |= set(re.findall(r"--config\.([a-z][\w.]*)", text))
        named |= set(re.findall(rf"(?:`|\bconfig\.)((?:{sections})\.[a-z]\w*)\b(?![*(])", text))
    assert len(named) > 50
    assert {key for key in named - DEFAULTS.keys() if not key.endswith((".md", ".py"))} == set()


def test_every_command_that_is_shown_parses():
    blocks = [x for page in PAGES for x in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)]
    lines = "".join(blocks).replace("\\\n", "").replace("python train.py", "k3jax train")
    commands = re.findall(r'\bk3jax ([a-z]+[^&#"\n]*)', lines.replace("$i", "0"))
    assert len(commands) > 25
    for command in commands:
        make_parser().parse_args([x for x in shlex.split(command) if not x.startswith("--config.")])


def test_every_file_that_is_named_exists():
    sources = [x for top in ("k3jax", "benchmarks", "tests") for x in (ROOT / top).rglob("*.py")]
    named = {x for path in sources + NOTEBOOKS for x in re.findall(r"docs/[\w-]+\.md", prose(path))}
    for text in map(prose, PAGES):
        named |= set(re.findall(r"`((?:k3jax|pallas_kernels|tests|scripts)/[\w/.]+)`", text))
    in_package = re.findall(
        r"`(?!pallas|k3jax)([\w/]+(?:\.py|/))`", prose(ROOT / "docs/architecture.md")
    )
    assert len(in_package) > 50
    named |= {f"k3jax/{name}" for name in in_package}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    manual = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert sorted(re.findall(r"\(docs/(.*?)\)", manual)) == [page.name for page in PAGES[1:]]


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
