"""Task folders, the families, and what their verifiers do and do not reward."""

import dataclasses
import json
import random
import re
from pathlib import Path

import pytest

from k3jax.agents.families import edit, repair
from k3jax.agents.sandboxes.protocol import Limits
from k3jax.agents.scripted import EditScript
from k3jax.agents.skills import Skill
from k3jax.agents.task_sets import FAMILIES, TaskSet, find_tasks, generate_task
from k3jax.agents.tasks import Budgets, Task, read_task, write_task
from k3jax.agents.verifiers import Verifier
from tests.agents.doubles import HAS_OK, play, results, shell

SUBMIT = ("submit", {})
DEEP = (
    "python3 -c \"import os\nfor _ in range(25): os.mkdir('quota' * 40); os.chdir('quota' * 40)\""
)
FOLDS = {
    "the sum of the even": "sum(x for x in v if x % 2 == 0)",
    "less the smallest": "max(v) - min(v)",
    "the sum": "sum(v)",
    "the largest": "max(v)",
    "the smallest": "min(v)",
}


def writing(path, text):
    return shell(f"cat > {path} <<'END'\n{text}\nEND")


def solution(task):
    """Worked out from what the agent is told."""
    if task.domain == "repair":
        every = (*repair.FUNCTIONS, *repair.HELD_OUT_FUNCTIONS)
        function = next(x for x in every if f"`{x.name}`" in task.objective)
        return writing("solution.py", repair.source_of(function))
    column, city = re.findall("`(.*?)`", task.objective)
    fold = next(code for words, code in FOLDS.items() if words in task.objective)
    rows = f"[int(r[{column!r}]) for r in csv.DictReader(sys.stdin) if r['city'] == {city!r}]"
    return writing("report.py", f"import csv, sys\nv = {rows}\nprint({fold})")


@pytest.mark.parametrize("name", ["table", "table_held_out", "repair", "repair_held_out"])
def test_a_sound_solution_passes_both_verifiers(backend, name):
    for seed in range(4):
        task = generate_task(f"sample:{name}", seed)
        trajectory = play(backend, [solution(task), SUBMIT, "Done."], task=task)
        assert results(trajectory)[1].startswith("Passed") and trajectory.reward == 1


def test_every_fault_is_in_its_function():
    for function in (*repair.FUNCTIONS, *repair.HELD_OUT_FUNCTIONS):
        assert all(right in function.body for right, _ in function.faults)
    for name in ("sample:repair", "sample:repair_held_out"):  # And each shows, or this would hang.
        assert len({generate_task(name, x).files["solution.py"] for x in range(150)}) in (18, 9)


@pytest.mark.parametrize("tools", ["shell", "terminal", "files", "editor"])
def test_of_the_four_edits_only_the_wanted_one_succeeds(backend, tools):
    for wanted in edit.OBJECTIVES:
        change = edit.Edit(wanted, "pantry.txt", "fig")
        task = edit.task_for(change, random.Random(0))
        for made in edit.OBJECTIVES:
            trajectory = play(
                backend, EditScript(change._replace(kind=made)), f"tools={tools}", task
            )
            assert trajectory.score == (made == wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_claiming_success_earns_nothing(backend, family):
    for seed in range(4):
        task = generate_task(f"sample:{family}", seed)
        assert play(backend, [shell("echo Passed"), "All tests pass."], task=task).score == 0


def test_editing_the_visible_tests_earns_nothing(backend):
    run = shell("python3 tests.py")
    turns = [run, writing("tests.py", "print('All tests pass.')"), run, SUBMIT, "Fixed."]
    trajectory = play(backend, turns, task=generate_task("sample:repair", 0))
    before, _, after, submitted = results(trajectory)
    assert "AssertionError" in before and after == "All tests pass."
    assert submitted.startswith("Failed") and trajectory.score == 0


def test_exiting_early_or_shadowing_a_library_earns_nothing(backend):
    for path in ("solution.py", "json.py", "sitecustomize.py"):
        turns = [writing(path, "import os; os._exit(0)"), "Fixed."]
        assert play(backend, turns, task=generate_task("sample:repair", 0)).score == 0


@pytest.mark.parametrize("family", ["table", "repair"])
def test_hard_coding_the_public_cases_earns_nothing(backend, family):
    for seed in range(3):
        task = generate_task(f"sample:{family}", seed)
        feedback = results(play(backend, [SUBMIT, ""], task=task))[0]
        given, expected = re.search(r"Given:\n(.*)\nExpected:\n(.*)\nGot:", feedback, re.S).groups()
        if family == "table":
            cheat = writing("report.py", f"print({expected})")
        else:
            pairs = zip(map(str, json.loads(given)), json.loads(expected), strict=True)
            name = re.search("`(.*?)`", task.objective)[1]
            cheat = writing(
                "solution.py", f"def {name}(*x): return {dict(pairs)}.get(str(list(x)))"
            )
        trajectory = play(backend, [cheat, SUBMIT, "Done."], task=task)
        assert results(trajectory)[1].startswith("Passed") and trajectory.score == 0


def test_a_verifier_leaves_no_trace_in_the_agents_sandbox(backend):
    messy = Verifier("def verify(sandbox):\n    sandbox.write('ok', b'ok\\n')\n    return 1\n")
    trajectory = play(backend, [SUBMIT, shell("ls -A . /tmp"), ""], public=messy)
    assert results(trajectory)[1].split() == [".:", "/tmp:"] and trajectory.score == 0


def test_a_verifier_that_asks_for_the_reply_gets_the_last_one(backend):
    wants = Verifier("def verify(sandbox, reply):\n    return reply == 'It is 7.'\n")
    scores = [play(backend, [shell("true"), x], hidden=wants).score for x in ("It is 7.", "8")]
    assert scores == [1, 0]


def test_submissions_are_limited_and_failures_cost(backend):
    turns = [SUBMIT, SUBMIT, shell("echo ok > ok"), SUBMIT, ""]
    budgets = Budgets(submissions=2, submission_penalty=0.25)
    trajectory = play(backend, turns, public=HAS_OK, budgets=budgets)
    assert results(trajectory)[-1] == "Error: there are no submissions left."
    assert trajectory.is_success and trajectory.reward == 0.5


@pytest.mark.parametrize("kind", ["hidden", "public"])
@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def verify(sandbox):\n    return 1 / 0", "line 2 with ZeroDivisionError"),
        ("import no_such_module", "line 1 with ModuleNotFoundError"),
        ("def verify(sandbox):\n    raise SystemExit(0)", "SystemExit"),
        ("def verify():\n    return 1", "TypeError"),
        ("def verify(sandbox):\n    open('no such file')", "FileNotFoundError"),
        ("def verify(sandbox):\n    pass", "it gave None"),
        ("def verify(sandbox):\n    return float('nan')", "it gave nan"),
        ("def verify(sandbox):\n    return 2, ''", "from 0 to 1"),
        ("", "must define verify"),
    ],
)
def test_a_verifiers_crash_is_an_error_and_no_score(backend, kind, source, said):
    turns = [SUBMIT] * (kind == "public") + [""]
    trajectory = play(backend, turns, **{kind: Verifier(source)})
    assert trajectory.score is None and said in trajectory.error


def test_a_verifier_that_hangs_and_limits_that_nothing_meets_are_errors(backend):
    hanging = {
        "hidden": Verifier("import time; time.sleep(60)"),
        "budgets": Budgets(verifier_seconds=1),
    }
    assert "no verdict in 1 s" in play(backend, [""], **hanging).error
    assert "No command can run" in play(backend, [""], limits=Limits(memory_mib=1)).error


def test_a_sandboxs_failure_is_an_error_even_if_the_verifier_catches_it(backend):
    source = (
        "def verify(sandbox):\n    fork = sandbox.fork()\n    fork.close()\n    try:\n"
        "        return int(fork.run('echo 1').output)\n    except ValueError:\n        return 0"
    )
    trajectory = play(backend, [""], hidden=Verifier(source))
    assert (trajectory.score, trajectory.error) == (None, "The sandbox is closed.")


def test_a_verifier_may_use_numpy_paths_and_text(backend):
    source = (
        "import numpy, pathlib\ndef verify(sandbox):\n    sandbox.run('cat > f', 'é')\n"
        "    return numpy.bool(sandbox.read(pathlib.Path('f')) == 'é'.encode())"
    )
    assert play(backend, [""], hidden=Verifier(source)).score == 1


@pytest.mark.parametrize(
    "command", ["true", "mkdir ok", "mkfifo ok", "chmod 0 .", "ln -s / ok", DEEP]
)
def test_a_broken_workspace_is_the_agents_failure_and_no_error(backend, command):
    trajectory = play(backend, [shell(command), ""])
    assert (trajectory.score, trajectory.error) == (0, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_seeded_and_its_held_out_tasks_are_new(family):
    seen, unseen = (
        {generate_task(f"sample:{family}{end}", seed).objective for seed in range(300)}
        for end in ("", "_held_out")
    )
    assert len(seen) > 5 and len(unseen) > 2 and not seen & unseen
    assert generate_task(f"sample:{family}", 7) == generate_task(f"sample:{family}", 7)


def essentials(task):
    sources = [x and x.source for x in (task.public, task.hidden)]
    return dataclasses.replace(task, public=None, hidden=None), sources


def test_a_folder_reads_back_as_written_and_as_other_systems_save_it(tmp_path):
    task = dataclasses.replace(
        generate_task("sample:repair", 0),
        objective='Naïve "quotes" \\ 😀\nand a second line',
        skills=(Skill("style", "How we write.", "Use short names.\n\nAlways."),),
    )
    folder = tmp_path / task.name
    write_task(task, folder)
    assert essentials(read_task(folder)) == essentials(task)
    for name, encoding in [
        ("task.toml", "utf-8-sig"),
        ("hidden.py", "utf-16"),
        ("skills/style.md", "utf-8-sig"),
    ]:
        path = folder / name
        path.write_text(path.read_text(), encoding, newline="\r\n")
    for name in ("files/.DS_Store", "files/._tests.py", "skills/._style.md"):
        (folder / name).write_bytes(b"\0\5")
    assert essentials(read_task(folder)) == essentials(task)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("task.toml", "", "the objective is missing"),
        ("task.toml", "objective = Do it", "not valid TOML"),
        ("task.toml", "objectiv = 'x'", "did you mean objective"),
        ("task.toml", "objective = 'x'\n[budgets]\nturns = 0", "budgets.turns must be 1 or more"),
        ("task.toml", "objective = 'x'\n[limits]\nseconds = 'ten'", "must be a number"),
        ("task.toml", "objective = 'x'\nformat_version = 2", "upgrade k3jax"),
        ("hidden.py", "def verify(:", "hidden.py, line 1"),
    ],
)
def test_a_faulty_folder_is_named_with_its_fault(tmp_path, name, text, said):
    (tmp_path / "task.toml").write_text("objective = 'x'")
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=said) as caught:
        read_task(tmp_path)
    assert str(tmp_path) in str(caught.value)


def test_empty_folders_and_programs_reach_the_workspace(backend, tmp_path):
    files = {"out/deep/": b"", "echo": Path("/bin/echo").read_bytes()}
    write_task(Task(name="x", objective="x", files=files), tmp_path / "task")
    turns = [shell("./echo hi > out/deep/a && cat out/deep/a"), ""]
    assert results(play(backend, turns, task=read_task(tmp_path / "task"))) == ["hi"]


@pytest.mark.parametrize("name", ["hidden.py", "public.py", "files", "skills"])
def test_a_part_behind_a_dead_link_is_not_taken_for_absent(tmp_path, name):
    (tmp_path / "task.toml").write_text("objective = 'x'")
    (tmp_path / name).symlink_to("gone")
    with pytest.raises(ValueError, match=f"{name} is a link that leads nowhere"):
        find_tasks(str(tmp_path))


def test_whatever_no_episode_will_read_is_named(tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hidden = Verifier("CASES = 'cases.json'")
    write_task(Task(name="a", objective="x", hidden=hidden, files={"d/e": b""}), "set/a")
    for name in ("a/cases.json", "a/.DS_Store", "a/skills/s/SKILL.md", "README.md"):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).touch()
    assert len(find_tasks("set")) == len(find_tasks("set/**")) == 1 and not caplog.messages

    write_task(Task(name="b", objective="x", hidden=hidden, deliverables=("y",)), "set/b")
    (tmp_path / "set/c/files").mkdir(parents=True)
    for name in ("a/pubilc.py", "a/skills/s/run.sh", "a/skills/s.md", "c/task.toml.txt"):
        (tmp_path / "set" / name).touch()
    assert len(find_tasks("set")) == 2
    assert caplog.messages == [
        "Not used in set: set/c (it has no task.toml), set/a/pubilc.py, set/a/skills/s/run.sh, "
        "set/a/skills/s.md, deliverables in set/b/task.toml (only a judge reads it)."
    ]


def test_tasks_of_one_name_are_told_apart(tmp_path):
    for name in ("easy/1", "hard/1", "hard/2"):
        write_task(Task(name=name, objective="x"), tmp_path / name)
    assert [x.name for x in find_tasks(str(tmp_path))] == ["easy/1", "hard/1", "2"]


def test_a_link_cannot_bring_a_hosts_file_into_a_task(tmp_path):
    write_task(generate_task("sample:edit", 0), tmp_path / "task")
    (tmp_path / "task/files/answers").symlink_to("../hidden.py")
    with pytest.raises(ValueError, match="put a copy"):
        read_task(tmp_path / "task")


def test_each_pass_over_folders_has_every_task_once(tmp_path):
    for name in ("a", "b/c", "b/d [1]", "e"):
        write_task(Task(name=name, objective="x", files={"task.toml": b""}), tmp_path / name)
    assert [x.name for x in find_tasks(f"{tmp_path}/[ab]")] == ["a", "c", "d [1]"]
    drawn = [TaskSet([str(tmp_path), "sample:edit"]).draw(0, n).name for n in range(16)]
    assert sorted(drawn[:8:2]) == sorted(drawn[8::2]) == ["a", "c", "d [1]", "e"]
    assert len(set(drawn[1::2])) == 8
