"""Runs cases for the supervisor, and tells it how each one goes, in lines of JSON:

{"machine": ..., "cases": ...}   First: the machine, and each chosen case with its mend.
{"began": name}                  A case is running.
{"set_aside": name}              It has stopped for now, with no result.
{"row": ...}                     Its result.
{"error": cause}                 Something raised. The device may be unusable, so this is last.
{"refusal": reason}              Nothing can be checked here.
"""

import concurrent.futures
import json
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from k3jax.checking.report import Row

type Timer = Callable[[], Row]


class Refusal(Exception):
    """Nothing can be checked on this machine as it is set up."""


class Case(NamedTuple):
    name: str
    # It may run beside other cases. One that measures time only compiles, and returns a timer,
    # which is called when nothing else is running.
    run: Callable[[], Row | Timer]
    mend: str | None = None  # What a user can do if it fails.
    is_optional: bool = False  # It runs only if --only matches it.


def work(describe: Callable[[], tuple[dict[str, str], list[Case]]]) -> None:
    """Follows the orders on the command line. `describe` gives the machine and all its cases."""
    orders, lock = json.loads(sys.argv[1]), threading.Lock()
    # Libraries print too, so the messages get standard output to themselves.
    with os.fdopen(os.dup(1), "w", buffering=1) as messages:
        os.dup2(2, 1)

        def say(**message: Any) -> None:
            with lock:
                messages.write(json.dumps(message) + "\n")

        try:
            machine, cases = describe()
            cases = [case for case in cases if _is_chosen(case, orders["only"])]
            say(machine=machine, cases={case.name: case.mend for case in cases})
            cases = [case for case in cases if case.name not in orders["skip"]]
            places = {name: place for place, name in enumerate(orders["last"])}
            cases.sort(key=lambda case: places.get(case.name, -1))
            if orders["threads"] > 1:
                cases = _run_together(cases, orders["threads"], say)
            for case in cases:
                say(began=case.name)
                result = case.run()
                say(row={"Case": case.name, **(result() if callable(result) else result)})
        except Refusal as error:
            say(refusal=str(error))
        except Exception as error:
            traceback.print_exc()
            say(error=f"{type(error).__name__}: {' '.join(str(error).split())}"[:200])


def _is_chosen(case: Case, only: str) -> bool:
    return bool(re.search(only, case.name, re.IGNORECASE)) if only else not case.is_optional


def _run_together(cases: list[Case], threads: int, say: Callable[..., None]) -> list[Case]:
    """Returns the timers, as cases.

    A case that raises is left for the next worker: another's fault, or memory, may be the cause.
    So are the timers then, since the device may be unusable.
    """
    raised = threading.Event()

    def attempt(case: Case) -> Case | None:
        say(began=case.name)
        try:
            result = case.run()
        except Exception:
            traceback.print_exc()
            raised.set()
            say(set_aside=case.name)
            return None
        if callable(result):
            say(set_aside=case.name)
            return case._replace(run=result)
        say(row={"Case": case.name, **result})
        return None

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        timers = [timer for timer in pool.map(attempt, cases) if timer]
    return [] if raised.is_set() else timers
