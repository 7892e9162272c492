"""MaxText's half of the comparison. It runs in an environment that need not have k3jax.

Its argument is a `Job` of __main__.py as JSON. It prints a line of JSON about the compiled step,
and then takes one step for each line of its input.
"""

import contextlib
import functools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import topologies

OFF = (
    "enable_checkpointing enable_goodput_recording monitor_goodput monitor_step_time_deviation "
    "enable_gcp_goodput_metrics enable_rolling_window_goodput enable_tensorboard megablox"
)


def maxtext_settings(job: dict[str, Any]) -> dict[str, Any]:
    model = job["model"]
    assert model["kda_heads"] == model["mla_heads"], "MaxText has one count for both."
    return dict.fromkeys(OFF.split(), False) | {
        "run_name": "benchmark",
        "hardware": "gpu" if job["gpu"] else "cpu",
        "skip_jax_distributed_system": True,
        "dataset_type": "synthetic",
        "model_name": "kimi-k3",
        "override_model_config": True,
        "attention": "dot_product",
        "per_device_batch_size": job["rows"],
        "max_target_length": job["length"],
        "dtype": model["dtype"],
        "vocab_size": model["vocab_size"],
        "base_emb_dim": model["width"],
        "moe_router_input_dim": model["width"],
        "base_num_decoder_layers": len(model["layers"]),
        "full_attn_layers": [i for i, letter in enumerate(model["layers"]) if letter == "M"],
        "attn_res_block_size": model["residual_block"],
        "base_num_query_heads": model["mla_heads"],
        "base_num_kv_heads": model["mla_heads"],
        "head_dim": model["kda_head_size"],
        "q_lora_rank": model["query_rank"],
        "kv_lora_rank": model["kv_rank"],
        "qk_nope_head_dim": model["key_size"],
        "qk_rope_head_dim": model["shared_key_size"],
        "v_head_dim": model["value_size"],
        "base_mlp_dim": model["dense_hidden"],
        "num_experts": model["experts"],
        "num_experts_per_tok": model["experts_per_token"],
        "base_moe_mlp_dim": model["expert_hidden"],
        "moe_intermediate_size": model["expert_hidden"],
        "routed_expert_hidden_size": model["expert_width"],
        "moe_expert_input_dim": model["expert_width"],
        "shared_experts": model["shared_experts"],
        "num_shared_experts": model["shared_experts"],
        "shared_intermediate_size": model["shared_experts"] * model["expert_hidden"],
        **job["settings"],
    }


def compile_step(job: dict[str, Any], folder: str) -> tuple[Any, Any, Any]:
    """Returns the step, and the shapes of its state and its batch."""
    import maxtext
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train import train, train_compile
    from maxtext.utils import maxtext_utils, sharding

    base = Path(maxtext.__file__).parent / "configs/base.yml"
    settings = maxtext_settings(job) | {"base_output_directory": folder}
    config = pyconfig.initialize(["", str(base)], **settings)
    devices = jax.devices()
    if job["gpu"]:
        options = {"target_config": job["gpu"], "topology": "1x1x1"}
        devices = topologies.get_topology_desc("", "cuda", **options).devices
    grid = maxtext_utils.create_device_mesh(config, devices)
    mesh = jax.sharding.Mesh(grid, config.mesh_axes)
    shapes, _, layout, _, model = train_compile.get_shaped_inputs(mesh, config)
    weights, layout = sharding.maybe_update_params_sharding_with_opt(config, layout)
    rows = sharding.get_input_data_sharding(config, mesh)
    step, *signature = maxtext_utils.get_functional_train_with_signature(
        train.train_step, rows, layout, model, config, weights
    )
    rules = train_compile.axis_rules(config.logical_axis_rules)
    compiled = train_compile.jit_and_compile(step, shapes, {}, mesh, *signature, config, rules)
    return compiled, *shapes


def first_value(rng: np.random.Generator, path: Any, x: Any) -> Any:
    """Random weights, so that the router spreads the tokens. The optimiser starts at zero."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), x.shape)
    name = jax.tree_util.keystr(path)
    if "optimizer" in name or x.dtype != np.float32:
        return np.zeros(x.shape, x.dtype)
    return rng.normal(float("scale" in name), 0.02, x.shape).astype(x.dtype)


def main(job: dict[str, Any]) -> None:
    with contextlib.redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as folder:
        step, state, batch = compile_step(job, folder)
    weights = nnx.filter_state(state["model"], nnx.Not(nnx.RngState))
    facts = {
        "parameters": sum(x.size for x in jax.tree.leaves(weights)),
        "temporaries": step.memory_analysis().temp_size_in_bytes,
        "text": step.as_text(),
    }
    print(json.dumps(facts), flush=True)
    if job["gpu"]:
        return
    rng = np.random.default_rng(0)
    state = jax.device_put(jax.tree.map_with_path(functools.partial(first_value, rng), state))
    ids = rng.integers(job["model"]["vocab_size"], size=(job["rows"], job["length"] + 1))
    given = {"inputs": ids[:, :-1], "targets": ids[:, 1:]}
    for name in ("inputs", "targets"):
        given[f"{name}_position"] = np.indices(ids[:, 1:].shape)[1]
        given[f"{name}_segmentation"] = np.ones_like(ids[:, 1:])
    batch = {name: given[name].astype(x.dtype) for name, x in batch.items()}
    for _ in sys.stdin:
        state, metrics = jax.block_until_ready(step(state, batch))
        print(float(metrics["scalar"]["learning/loss"]), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
