"""`k3jax plan --nocompile`, which needs no libtpu."""

import json
import math

import numpy as np
import pytest

from k3jax.cli.main import main
from k3jax.planning.token_time import WORKED_OUT, busiest_share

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
    result = json.loads(plan(capsys, f"--config=k3 --json --config.model.remat=sublayer {options}"))
    assert (result["fits"], result["compiled"], result["mesh"]["data"]) == (None, False, replicas)
    assert result["kernels"] == "KDA tpu, MLA tpu, experts tpu"
    share = 4 * K3_PARAMETERS * replicas / devices
    assert share <= result["memory"]["weights"] < 1.03 * share  # A few sizes do not divide.


def test_it_never_promises_a_fit(capsys):
    text = plan(capsys, "--config=k3_lora --topology=v5p --config.model.remat=sublayer")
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
    one, many = result["decoding"]
    assert (one["streams"], many["streams"], one["context"]) == (1, 32, 8192)
    for time in (one, many):
        seconds = sum(part["seconds"] for part in time["parts"])
        assert time["tokens_per_second"] == pytest.approx(time["streams"] / seconds)
        assert time["ms_per_token"] == pytest.approx(1000 * seconds)
    # One token reads the 3.1 billion weights that it uses and the head, an eighth on each chip.
    read = {x["name"]: x["bytes"] for x in one["parts"] if x["name"] in WORKED_OUT}
    assert read["chosen_experts"] == pytest.approx(26 * 8 * 3 * 2304 * 1024 * 2 / 8)
    assert read["cached_entries"] == 8192 * 7 * 640 * 2 // 8
    assert 1 < sum(x["bytes"] for x in one["parts"]) / (3.1e9 * 2 / 8) < 1.3


def test_k3_keeps_no_large_matrix_whole_and_waits_for_its_vector_units(capsys):
    options = "--config=k3 --config.model.packed_experts=true --serve --topology=v5p:2x4x4"
    result = json.loads(plan(capsys, f"{options} --json"))
    routed = 92 * 896 * 3 * 3584 * 3072
    evenly = routed * 17 / 32 / 32 + (result["parameters"] - routed) * 2 / 8
    assert 1 < result["memory"]["weights"] / evenly < 1.02
    slowest = result["decoding"][1]["parts"][0]
    assert (slowest["name"], slowest["kind"]) == ("chosen_experts", "decoding MXFP4")


@pytest.mark.parametrize(("tokens", "devices"), [(1, 1), (4, 4), (64, 4)])
def test_the_busiest_devices_experts_are_as_many_as_random_routing_gives(tokens, devices):
    ranks = np.random.default_rng(0).random((200, tokens, 896)).argsort(-1)
    used = (ranks < 16).any(1).reshape(200, devices, -1).sum(-1).max(-1).mean()
    assert 0.99 < busiest_share(896, 16, tokens, devices) / used < 1.08


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--config=k3 --topology=v5e:32x32", "the largest slice 256"),
        ("--config=k3 --topology=v5p:2x2x2", "does not fit the 8 tpu"),
        ("--config=k3 --topology=v5p --fastest", "with its size"),
        ("--config=k3 --topology=v5p:2x4x4 --serve --fastest", "training settings"),
    ],
)
def test_bad_input_is_explained(capsys, options, message):
    assert main(["plan", "--nocompile", *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_steps_parts_add_up_to_the_models_own_count_and_overlap_hides_only_transfers(capsys):
    options = "--config=k3 --topology=v5p:8x8x16 --config.model.remat=latent"
    result = json.loads(plan(capsys, f"{options} --json"))
    tokens, parts = 4096 * 8192, result["parts"]
    weights = result["active_parameters"] + 7168 * 163_840
    assert 1 < result["flops"]["forward and backward"] / (6 * weights * tokens) < 1.1
    # Five trips for a token's 16 rows, each of which crosses the middle of a ring of 8 chips.
    [exchange] = [x for x in parts if (x["name"], x["kind"]) == ("experts", "ragged-all-to-all")]
    assert exchange["seconds"] == pytest.approx(
        5 * 92 * tokens / 1024 * 16 * 7168 / 100e9, rel=0.05
    )
    work = sum(part["seconds"] for part in parts if not part["is_transfer"])
    serial, overlapped = result["step_seconds"].values()
    assert serial == pytest.approx(sum(part["seconds"] for part in parts))
    assert max(result["least_seconds"].values()) < work < overlapped < 75 < serial
    ideal = 6 * weights * tokens / 1024 / 459e12
    assert result["mfu"]["with overlap"] == pytest.approx(ideal / overlapped, rel=0.05)


def test_the_search_leaves_a_slow_mesh_and_its_flags_give_the_plan_that_it_printed(capsys):
    job = "--config=small --topology=v5e:2x1 --config.model.layers=M --config.accumulation_steps=1"
    slow = (
        f"{job} --json --config.mesh.fsdp=1 --config.mesh.tensor=2 --config.model.remat=projections"
    )
    before, best = (json.loads(plan(capsys, slow + more)) for more in ("", " --fastest"))
    assert best["mesh"]["tensor"] == 1 and best["traced_memory"] < best["memory_limit"]
    assert best["step_seconds"]["with overlap"] < before["step_seconds"]["with overlap"]
    flags = best["advice"][0].partition(" is ")[2]
    assert json.loads(plan(capsys, f"{job} --json {flags}")) | {"advice": best["advice"]} == best


def test_what_the_estimate_rules_out_is_refused_and_a_search_says_if_nothing_fits(capsys):
    job = "--config=small --topology=v5e:1x1 --config.model.layers=M --config.accumulation_steps=1"
    with pytest.raises(SystemExit):
        plan(capsys, f"{job} --config.data.batch_size=128 --config.model.remat=matmuls")
    text = capsys.readouterr().out
    assert "It does not fit" in text and "Set model.remat=auto" in text and "MFU" not in text
    row = "--config.data.batch_size=1 --config.data.sequence_length=524288"
    with pytest.raises(SystemExit):
        plan(capsys, f"{job} {row} --config.model.remat=sublayer --fastest")
    assert "fastest found" not in capsys.readouterr().out


def test_what_is_offloaded_is_counted_on_the_host(capsys):
    job = "--config=small --topology=v5e:1x1 --config.model.layers=M --json"
    result = json.loads(plan(capsys, f"{job} --config.model.remat=offload"))
    assert result["host_memory"] == 2 * 16 * 2048 * 768 * 2
    assert result["memory"]["saved activations"] == 0
