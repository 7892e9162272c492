"""The counterpart of maxtext_worker.py, for whichever checkout of k3jax is on the path.

It uses only what every release has, so that an earlier one can be timed in the same run.
"""

import json
import sys
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

import k3jax
from k3jax.training.compiling import lower_step
from k3jax.training.optimizer import init_optimizer
from k3jax.training.presets import freeze
from k3jax.training.step import TrainState


def main(job: dict[str, Any]) -> None:
    data = {"batch_size": job["rows"], "sequence_length": job["length"]}
    config = freeze({"model": job["model"] | job["settings"], "data": data})
    devices = jax.devices()
    if job["gpu"]:
        options = {"target_config": job["gpu"], "topology": "1x1x1"}
        devices = topologies.get_topology_desc("", "cuda", **options).devices
    with jax.set_mesh(k3jax.make_mesh(devices)):
        step = lower_step(config, config.model).compile()
        weights = jax.eval_shape(lambda: k3jax.create_model(config.model))
        memory = step.memory_analysis()
        assert memory
        facts = {
            "parameters": sum(x.size for x in jax.tree.leaves(weights)),
            "temporaries": memory.temp_size_in_bytes,
            "text": step.as_text(),
        }
        print(json.dumps(facts), flush=True)
        if job["gpu"]:
            return
        model = k3jax.create_model(config.model)
        state = TrainState(model, init_optimizer(model))
        shape = (1, job["rows"], job["length"] + 1)
        ids = np.random.default_rng(0).integers(job["model"]["vocab_size"], size=shape, dtype="i4")
        ones = np.ones_like(ids[..., 1:])
        batch = {"tokens": ids[..., :-1], "targets": ids[..., 1:], "segment_ids": ones}
        batch["weights"] = ones.astype(np.float32)
        # The first release takes the step's number, and later ones the rate and a switch.
        arguments = (batch, 0) if len(step.args_info[0]) == 3 else (batch, 1e-5, True)
        for _ in sys.stdin:
            state, metrics = jax.block_until_ready(step(state, *arguments))
            print(float(metrics["loss"]), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
