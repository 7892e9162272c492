"""What a config takes, what it makes of it, and the words with which it refuses the rest."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from k3jax.errors import UserError
from k3jax.settings import field_types, flatten, from_dict, parse_value
from k3jax.training.config import DataConfig, Default, TrainConfig


def config_with(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return from_dict(TrainConfig, value)


@pytest.mark.parametrize(
    ("key", "given", "kept"),
    [
        ("steps", 1e3, 1000),
        ("steps", np.int64(7), 7),
        ("optimizer.qk_clip", 50, 50.0),
        ("optimizer.qk_clip", None, None),
        ("optimizer.learning_rate", Default(0.5), Default(0.5)),
        ("optimizer.weight_decay", Default(0), Default(0)),
        ("data.train", Path("a/b.txt"), "a/b.txt"),
        ("rl.tasks", [Path("a"), "b"], ("a", "b")),
    ],
)
def test_a_value_takes_its_fields_type(key, given, kept):
    config = dataclasses.replace(config_with(key, given), seed=1)
    found = flatten(dataclasses.asdict(config))[key]
    assert (found, type(found)) == (kept, type(kept))
    assert hash(config) == hash(dataclasses.replace(config))


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("steps", "3", "must be a whole number, not '3'"),
        ("steps", True, "must be a whole number, not True"),
        ("steps", 2.5, "must be a whole number, not 2.5"),
        ("steps", None, "must be a whole number, not None"),
        ("steps", [1], "must be a whole number, not [1]"),
        ("stop_at", 0, "must be positive, not 0"),
        ("seed", 2**31, "must be from 0 to 2^31 - 1, not 2147483648"),
        ("eval.every", -1, "must be 0 or more, not -1"),
        ("optimizer.momentum", 1.0, "must be at least 0 and below 1, not 1.0"),
        ("optimizer.qk_clip", float("inf"), "must be a number, not inf"),
        ("optimizer.qk_clip", float("nan"), "must be a number, not nan"),
        ("optimizer.qk_clip", True, "must be a number, not True"),
        ("optimizer.offload", 1, "must be true or false, not 1"),
        ("data.train", 3.0, "must be text, not 3.0"),
        ("data.holdout_from", "start", "must be everywhere or end, not 'start'"),
        ("rl.clip_low", 0.2, "must be negative, not 0.2"),
        ("rl.tasks", "a", "must be a list, not 'a'"),
        ("rl.tasks", ["a", 2], "must be text, not 2"),
        ("model.width", "wide", "must be a whole number, not 'wide'"),
        ("data", 3, "is a section, not 3"),
    ],
)
def test_a_bad_value_is_refused_in_plain_words(key, value, complaint):
    with pytest.raises(UserError) as refusal:
        config_with(key, value)
    assert str(refusal.value) == f"{key} {complaint}."


@pytest.mark.parametrize(
    ("values", "hint"),
    [
        ({"optimizer": {"lr": 1}}, "did you mean optimizer.learning_rate?"),
        ({"optimiser": {}}, "did you mean optimizer?"),
        ({"model": {"widht": 1}}, "did you mean model.width?"),
        ({"learning_rate": 1}, "did you mean optimizer.learning_rate?"),
        ({"optimizer.momentum": 0.9}, "nested, as {'optimizer': {'momentum': ...}}."),
    ],
)
def test_an_unknown_key_gets_the_one_that_was_meant(values, hint):
    with pytest.raises(UserError) as refusal:
        from_dict(TrainConfig, values)
    assert str(refusal.value).endswith(hint)


def test_no_number_of_a_job_is_left_without_a_range():
    kinds = field_types(TrainConfig)
    numbers = [key for key in kinds if kinds[key] in (int, float, int | None, float | None)]
    assert len(numbers) > 50
    for key in numbers:
        if not key.startswith(("model.", "mesh.")):
            with pytest.raises(UserError, match=f"^{key} must be"):
                config_with(key, 1 if key == "rl.clip_low" else -1)


def test_a_section_that_is_built_directly_is_checked_with_its_job():
    with pytest.raises(UserError, match=r"^data.batch_size must be positive, not 0"):
        TrainConfig(data=DataConfig(batch_size=0))


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("stop_at", "none", None),
        ("stop_at", "1e3", 1000),
        ("data.holdout_from", "end", "end"),
        ("data.text_field", "12", "12"),
        ("rl.effort_limits", "[1, 2.5]", (1.0, 2.5)),
        ("optimizer.balance_experts", "False", False),
    ],
)
def test_a_command_lines_text_is_read_by_its_fields_type(key, text, value):
    assert parse_value(key, text, field_types(TrainConfig)[key]) == value
