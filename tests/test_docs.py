"""The manual says what the code does."""

import dataclasses
import re

import pytest

from k3jax.settings import flatten
from k3jax.training.config import TrainConfig
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_reference_has_every_key_with_its_default():
    rows = re.findall(r"^\| `(\S+)` \| `(\S+)` \|", (ROOT / "docs/config.md").read_text(), re.M)
    defaults = flatten(dataclasses.asdict(TrainConfig()))
    assert dict(rows) == {key: repr(value) for key, value in defaults.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
