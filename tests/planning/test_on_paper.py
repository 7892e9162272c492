"""`k3jax plan --nocompile`, which needs no libtpu."""

import json
import math

import pytest

from k3jax.cli.main import main

K3_PARAMETERS = 2_779_484_476_000
K3_RELEASED_BYTES = 1_560_860_324_864  # The `total_size` in the index of Moonshot's checkpoint.


def plan(capsys, options):
    assert main(["plan", "--nocompile", *options.split()]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "devices", "replicas"),
    [
        ("--topology=v5p:8x8x16", 1024, 1),
        ("--topology=tpu7x:8x8x8 --slices=2 --config.accumulation_steps=2", 2048, 2),
    ],
)
def test_the_weights_are_shared_out_within_each_slice(capsys, options, devices, replicas):
    result = json.loads(plan(capsys, f"--config=k3 --json {options}"))
    assert (result["fits"], result["compiled"], result["mesh"]["data"]) == (None, False, replicas)
    assert result["kernels"] == "KDA tpu, MLA tpu, experts tpu"
    share = 4 * K3_PARAMETERS * replicas / devices
    assert share <= result["memory"]["weights"] < 1.03 * share  # A few sizes do not divide.


def test_it_never_promises_a_fit(capsys):
    text = plan(capsys, "--config=k3_lora --topology=v5p")
    assert "The smallest slice that may fit is v5p:2x4x4." in text and "It fits" not in text


def test_the_smallest_slice_for_lora_follows_from_the_released_checkpoints_size(capsys):
    # A micro-batch is 32 rows of 4,096 tokens. Each of 93 layers must keep at least its input.
    least = K3_RELEASED_BYTES + 32 * 4096 * 93 * 7168 * 2
    chips = 2 ** math.ceil(math.log2(least / (95 * 2**30)))
    result = json.loads(plan(capsys, "--config=k3_lora --topology=v5p --json"))
    assert math.prod(result["mesh"].values()) == chips
    assert result["memory"]["weights"] == pytest.approx(K3_RELEASED_BYTES / chips, rel=0.01)


def test_what_cannot_fit_is_refused_with_what_to_change(capsys):
    with pytest.raises(SystemExit):
        plan(capsys, "--config=k3 --topology=v5p:4x4x8 --config.mesh.data=2")
    text = capsys.readouterr().out
    assert "does not fit" in text and "Set mesh.data=1 and mesh.fsdp=2" in text


def test_no_slice_is_advised_that_does_not_exist(capsys):
    with pytest.raises(SystemExit):
        plan(capsys, "--config=k3 --topology=v5e:16x16")
    assert "Use chips with more memory" in capsys.readouterr().out


def test_a_servers_cache_takes_all_but_a_guess_at_the_working_space(capsys):
    result = json.loads(plan(capsys, "--config=kimi_linear --serve --topology=v5e --json"))
    assert (result["topology"], result["fits"]) == ("v5e:2x4", None)
    assert 0.85 < sum(result["memory"].values()) / result["memory_limit"] < 0.95
    # Seven MLA layers keep 576 channels of a token, which a TPU pads to 640, over eight chips.
    assert result["memory"]["pool"] == result["cache_tokens"] * 7 * 640 * 2 // 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--config=k3 --topology=v5e:32x32", "the largest slice 256"),
        ("--config=k3 --topology=v5p:2x2x2", "does not fit the 8 tpu"),
    ],
)
def test_bad_input_is_explained(capsys, options, message):
    assert main(["plan", "--nocompile", *options.split()]) == 1
    assert message in capsys.readouterr().err
