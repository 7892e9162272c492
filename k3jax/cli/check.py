"""`k3jax check`."""

import argparse
import json
import os
import re
import signal
from pathlib import Path

from k3jax.checking.report import as_markdown, verdict
from k3jax.checking.supervisor import Supervisor
from k3jax.errors import UserError, require
from k3jax.files import is_remote

MOST_THREADS = 8


def run(options: argparse.Namespace) -> None:
    require(0 < options.minutes <= 1440, "--minutes must be positive, and at most a day.")
    require(not is_remote(options.output), "--output must be a local folder.")
    try:
        re.compile(options.only)
    except re.error as error:
        raise UserError(f"--only must be a regular expression ({error}).") from None
    output = Path(options.output).expanduser()
    try:
        output.mkdir(parents=True, exist_ok=True)
        for name in ("check.md", "check.json"):  # So that no earlier verdict outlives this check.
            (output / name).unlink(missing_ok=True)
        log = (output / "check.log").open("w")
    except OSError as error:
        raise UserError(f"--output must be a folder that can be written to ({error}).") from None
    threads = max(1, min((os.cpu_count() or 1) // 2, MOST_THREADS))
    # Or a worker that has hung would outlive this process, and go on holding the device.
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        results = Supervisor(options.only, 60 * options.minutes, log).run(threads)
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
        log.close()
    require(
        results.rows,
        f"No case on this machine ({results.machine['Device']}) matches --only={options.only}. "
        "docs/check.md lists the cases, with the device and the package that each needs.",
    )
    report = as_markdown(results)
    print(f"\n{report}", flush=True)
    facts = {"ok": results.is_all_right, "machine": results.machine, "rows": results.rows}
    (output / "check.md").write_text(report, encoding="utf-8")
    (output / "check.json").write_text(json.dumps(facts | {"verdict": verdict(results)}, indent=1))
    print(f"Saved as check.md and check.json in {output}, beside check.log.")
    if not results.is_all_right:
        raise SystemExit(1)
