"""The rollouts' position as a checkpoint holds it, so that it never parts from the weights."""

import jax
import numpy as np

from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.model.trees import on_devices
from k3jax.parallel.hosts import to_host
from k3jax.rl.rollouts import Position


def position_trees(position: Position, groups: int) -> dict[str, dict[str, jax.Array]]:
    unfinished = [*position.unfinished, *[-1] * (groups - len(position.unfinished))]
    arrays = {"begun": np.int32(position.begun), "unfinished": np.array(unfinished, np.int32)}
    return {"rollouts": jax.device_put(arrays, jax.P())}


def stored_position(run: RunFolder, step: int, groups: int) -> Position:
    if not step:
        return Position()
    targets = on_devices(jax.eval_shape(lambda: position_trees(Position(), groups)))
    arrays = orbax_io.restore(run.checkpoints, step, targets)["rollouts"]
    unfinished = to_host(arrays["unfinished"]).tolist()
    return Position(int(to_host(arrays["begun"])), tuple(x for x in unfinished if x >= 0))
