"""The most memory that a program holds at once, if its tasks run in the order of its trace."""

from collections.abc import Collection

from k3jax.costs.tasks import Buffer, Tasks


def peak_bytes(program: Tasks) -> int:
    """On one device, with its arguments, which are taken to be donated."""
    return sum(map(_size, program.inputs)) + _growth(program, owned=program.inputs)


def _size(buffer: Buffer) -> int:
    return 0 if buffer.is_on_host else buffer.bytes


def _growth(program: Tasks, owned: Collection[Buffer]) -> int:
    """The most that it adds to what was held before. It may overwrite its `owned` inputs."""
    last_use = {x: task for task in program.tasks for x in (*task.outputs, *task.inputs)}
    held, results = set(owned), set(program.outputs)
    total = peak = 0
    for task in program.tasks:
        done = {x for x in (*task.inputs, *task.outputs) if last_use[x] is task} - results
        overwritten = {x.reuses for x in task.outputs if x.reuses} & held & done
        held -= overwritten
        total += sum(map(_size, task.outputs)) - sum(map(_size, overwritten))
        held.update(task.outputs)
        inside = 0
        for _, body in task.bodies:
            first = len(body.inputs) - len(task.inputs)
            carried = [body.inputs[first + place] for place in task.op.carried]
            own_results = sum(map(_size, task.outputs)) if task.op.name == "cond" else 0
            inside = max(inside, _growth(body, carried) - own_results)
        peak = max(peak, total + inside)
        total -= sum(map(_size, done & held))
        held -= done
    return peak
