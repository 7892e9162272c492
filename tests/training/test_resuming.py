"""A run of RL may follow its tasks and teachers, by their names, to a new place."""

import pytest

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import UserError
from k3jax.training.presets import freeze
from k3jax.training.resuming import check_agreement


@pytest.mark.parametrize(
    ("key", "before", "now", "agrees"),
    [
        ("tasks", "sample:edit {}/gone/maths", "sample:edit {}/new/maths", True),
        ("tasks", "{}/gone/maths/*", "{}/new/maths/*", True),
        ("tasks", "{}/gone/maths/*", "{}/new/chess/*", False),
        ("tasks", "{}/here/*", "{}/new/here/*", False),
        ("tasks", "{}/here/maths", "{}/new/maths", False),
        ("tasks", "{}/gone/maths", "{}/new/chess", False),
        ("tasks", "{}/gone/maths", "{}/new/maths sample:edit", False),
        ("teachers", "code/low={}/gone/coder", "code/low={}/new/coder", True),
        ("teachers", "code/low={}/gone/coder", "code/max={}/new/coder", False),
        ("teachers", "*=gs://one/coder", "*=gs://other/coder", False),
    ],
)
def test_only_a_move_is_taken(tmp_path, key, before, now, agrees):
    (tmp_path / "here" / "maths").mkdir(parents=True)
    run = RunFolder(tmp_path)
    stored, config = (
        freeze({"rl": {"tasks": ["sample:edit"], key: [x.format(tmp_path) for x in text.split()]}})
        for text in (before, now)
    )
    try:
        check_agreement(config, stored, run, start=1)
        refusal = ""
    except UserError as error:
        refusal = str(error)
    assert (f"was trained with rl.{key}=" in refusal) != agrees
