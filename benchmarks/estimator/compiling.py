"""Compiles a target in a process of its own, since libtpu reads its flags only when it loads."""

import importlib.metadata
import json
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.estimator.chips import CHIPS, CostError
from k3jax.planning.topology import OFFLINE


def compile_here(target: str, chip_name: str, arguments: dict[str, Any], folder: str) -> None:
    import jax
    from jax.experimental import topologies

    chip = CHIPS[chip_name]
    topology = topologies.get_topology_desc(chip.topology, "tpu", chip_config_name=chip.chip_config)
    mesh = jax.sharding.Mesh(topology.devices[:1], ("estimate",))
    sharding = jax.NamedSharding(mesh, jax.P())
    # The mesh tells Pallas the chip. Some libraries go by the default backend instead.
    with (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        mock.patch.object(jax, "default_backend", lambda: "tpu"),
    ):
        function, shapes = pkgutil.resolve_name(target)(**arguments)
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes
        )
        compiled = jax.jit(function).lower(*shapes).compile()
    memory = compiled.memory_analysis()
    assert memory is not None
    facts = {
        "io_bytes": memory.argument_size_in_bytes + memory.output_size_in_bytes,
        "temp_bytes": memory.temp_size_in_bytes,
        "versions": {name: importlib.metadata.version(name) for name in ("jax", "libtpu")},
    }
    Path(folder, "facts.json").write_text(json.dumps(facts))
    Path(folder, "hlo.txt").write_text(compiled.as_text() or "")


def compile_target(target: str, chip: str, arguments: dict[str, Any], folder: Path) -> None:
    """Leaves the compiler's dumps in `folder`."""
    flags = [
        f"--xla_jf_dump_to={folder / 'llo'}",
        "--xla_jf_dump_llo_text=true",
        # Unlike `final_bundles`, this listing has the cycles spent waiting for a result.
        "--xla_jf_dump_llo_pass_label_regex=packed-bundles-post-ra|pre-delay",
        "--xla_jf_hlo_deduplication_all_unique=true",  # Or identical ops share one dump.
    ]
    environment = os.environ | OFFLINE
    environment["LIBTPU_INIT_ARGS"] = " ".join([environment.get("LIBTPU_INIT_ARGS", ""), *flags])
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # A cache hit dumps nothing.
    program = (
        f"import json, sys; from {__name__} import compile_here; "
        "compile_here(*json.loads(sys.argv[1]))"
    )
    command = [sys.executable, "-c", program, json.dumps([target, chip, arguments, str(folder)])]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        causes = re.findall(r"^[\w.]*Error.*", done.stderr, re.MULTILINE)
        cause = causes[-1][:1000] if causes else done.stderr[-2000:]
        raise CostError(f"Compiling {target} for {chip} failed: {cause}")
