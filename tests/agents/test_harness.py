"""Each module does its job, and any combination of them runs."""

import collections
import json

import pytest

from k3jax.agents.harness import MODULES, PRESETS, Harness, draw_harness
from k3jax.agents.sandboxes.protocol import Limits, SandboxError
from k3jax.agents.scripted import Script
from k3jax.agents.skills import Skill
from k3jax.agents.tasks import Budgets
from tests.agents.doubles import Watched, play, results, shell

OK = shell("echo ok > ok")
NOISE = [shell(f"printf {letter}%0299d 0") for letter in "ABCDEFGH"]


def names(tools):
    return [tool["function"]["name"] for tool in tools]


def text_of(conversation):
    return json.dumps(conversation.messages)


def test_the_sampler_is_seeded_and_reaches_every_choice():
    drawn = [draw_harness(["random"], seed) for seed in range(200)]
    assert drawn == [draw_harness(["random"], seed) for seed in range(200)]
    assert len(set(drawn)) > 150
    for kind, choices in MODULES.items():
        assert {getattr(x, kind) for x in drawn} == set(choices) and len(choices) >= 2
    assert all(draw_harness([x.name], 0) == x for x in drawn)


def test_a_mixture_keeps_to_what_it_describes():
    mixture = ["pair+context=keep", "tools=shell|terminal"]
    counts = collections.Counter(draw_harness(mixture, seed) for seed in range(400))
    pair = Harness(tools="files", prompt="careful", memory="notes")
    assert counts.keys() == {pair, Harness(), Harness(tools="terminal")}
    assert 160 < counts[pair] < 240


@pytest.mark.parametrize(
    ("description", "said"),
    [
        ("huge", "neither a preset"),
        ("tools=", "neither"),
        ("tools=vim", "must be shell or"),
        ("memory=no.py:f", "no file"),
    ],
)
def test_a_wrong_description_lists_the_choices(description, said):
    with pytest.raises(ValueError, match=said):
        draw_harness([description], 0)


def test_every_preset_and_any_combination_can_solve_a_task(backend):
    calls = {
        "shell": OK,
        "terminal": ("exec_command", {"cmd": "echo ok > ../ok", "workdir": "a b"}),
        "files": ("write_file", {"path": "ok", "text": "ok\n"}),
        "editor": ("Write", {"file_path": "ok", "content": "ok\n"}),
    }
    presets = [draw_harness([name], 0) for name in PRESETS]
    for harness in presets + [draw_harness(["random"], seed) for seed in range(20)]:
        trajectory = play(
            backend, [calls[harness.tools], "Done."], harness.name, files={"a b/c": b""}
        )
        assert trajectory.is_success and trajectory.answer == "Done.", harness


def test_the_editor_reads_searches_and_edits_exactly(backend):
    def edit(old):
        return "Edit", {"file_path": "f", "old_string": old, "new_string": "two"}

    turns = [
        *(edit("o"), edit("ten"), edit("too"), ("Read", {"file_path": "f", "offset": 2})),
        *(("Grep", {"pattern": "-|tw"}), ("Bash", {"command": "od -An -c f | tr -d ' '"}), ""),
    ]
    said = results(play(backend, turns, "tools=editor", files={"f": b"one\r\ntoo\n\xff"}))
    assert "not 3 times" in said[0] and "not 0 times" in said[1]
    assert said[3:] == ["2\ttwo\n3\t\ufffd", "./f:2:two", "one\\r\\ntwo\\n377"]


def test_a_long_file_is_read_in_parts(backend):
    turns = [("read_file", {"path": "f", "first_line": x}) for x in (2, 4, 10**30)]
    fields = {"files": {"f": b"a" * 50 + b"\n" + b"".join(b"%050d\n" % x for x in (2, 3, 4))}}
    said = results(
        play(backend, [*turns, ""], "tools=files", limits=Limits(output_bytes=102), **fields)
    )
    assert said == [f"{2:050}\n{3:050}\n[cut off at line 3]", f"{4:050}", "[empty]"]


def test_the_file_tools_list_append_and_read(backend):
    def append(path):
        return "write_file", {"path": path, "text": "2\n", "append": True}

    turns = [append("d/f"), append("new"), ("list_files", {}), ("read_file", {"path": "d/f"}), ""]
    said = results(play(backend, turns, "tools=files", files={"d/f": b"1\n"}))
    assert said[2:] == ["d/f\nnew", "1\n2"]


@pytest.mark.parametrize(
    "call",
    [
        ("vim", {}),
        ("shell", {}),
        ("shell", []),
        ("shell", {"command": 1}),
        ("shell", {"command": "ls", "x": 1}),
    ],
)
def test_a_faulty_call_is_answered_and_the_episode_goes_on(backend, call):
    trajectory = play(backend, [call, OK, ""])
    assert results(trajectory)[0].startswith("Error: ") and trajectory.is_success


def test_budgets_end_an_episode_and_its_state_is_still_scored(backend):
    for name in ("turns", "tokens"):
        trajectory = play(backend, [OK] * 9, budgets=Budgets(**{name: 3}))
        assert (trajectory.ending, trajectory.turns, trajectory.score) == (name, 3, 1)


def test_a_call_in_a_reply_that_was_cut_off_is_not_run(backend):
    class CutOff(Script):
        def reply(self, *arguments):
            return super().reply(*arguments)._replace(is_cut_off=True)

    trajectory = play(backend, CutOff([OK]))
    assert (trajectory.ending, trajectory.score) == ("context", 0)


def test_the_sandbox_is_paused_while_the_model_thinks(backend, monkeypatch):
    made, create = [], backend.create
    monkeypatch.setattr(backend, "create", lambda *x: made.append(create(*x)) or made[-1])

    class Probing(Script):
        def next_turn(self, conversation):
            with pytest.raises(SandboxError, match="paused"):
                made[0].run("true")
            return super().next_turn(conversation)

    assert play(backend, Probing([OK, ""])).is_success


def test_keeping_everything_ends_at_the_limit(backend):
    trajectory = play(backend, Watched([*NOISE, OK, ""], context=1300))
    assert (trajectory.ending, trajectory.turns, trajectory.score) == ("context", 5, 0)


def test_truncating_keeps_the_task_and_the_latest_turns_and_trains_each_turn_once(backend):
    policy = Watched([*NOISE, OK, ""], context=1300)
    trajectory = play(backend, policy, "context=truncate+prompt=brief")
    last = text_of(policy.prompts[-1])
    assert trajectory.is_success and "Write ok" in last and "coding agent" in last
    assert "H000" in last and "A000" not in last
    messages = [x for record in trajectory.records() for x in record["messages"]]
    trained = [x for x in messages if x["role"] == "assistant" and x.get("weight") != 0]
    assert len(trained) == trajectory.turns == 10


def test_a_summary_replaces_the_history(backend):
    turns = [*NOISE[:4], "I saw A to D.", *NOISE[4:], "I saw A to H.", OK, ""]
    policy = Watched(turns, context=1550)
    trajectory = play(backend, policy, "context=summarise")
    assert trajectory.is_success and len(trajectory.conversations) == 3
    assert "A000" in text_of(policy.prompts[4]) and "nearly full" in text_of(policy.prompts[4])
    assert policy.prompts[-2].messages == [
        {"role": "user", "content": "Write ok to ok.\n\nYour work so far:\nI saw A to H."}
    ]


@pytest.mark.parametrize("context", ["truncate", "summarise"])
def test_one_result_longer_than_the_context_is_survived(backend, context):
    policy = Watched([shell("seq 2000"), *["Summary."] * (context == "summarise"), OK, ""], 1500)
    assert play(backend, policy, f"context={context}").is_success


def test_a_skill_enters_the_context_only_when_it_is_loaded(backend):
    skills = (Skill("ok", "How to write ok.", "Use echo."),)
    policy = Watched([("load_skill", {"name": "ok"}), ""])
    play(backend, policy, "skills=on_demand", skills=skills)
    assert "How to write ok." in text_of(policy.prompts[0])
    assert ["Use echo." in text_of(x) for x in policy.prompts] == [False, True]
    play(backend, policy := Watched([""]), "skills=preloaded", skills=skills)
    assert "Use echo." in text_of(policy.prompts[0])


@pytest.mark.parametrize(
    ("memory", "call", "is_kept"),
    [
        ("notes", ("remember", {"note": "The word is plum."}), True),
        ("file", shell("echo The word is plum. > AGENTS.md"), True),
        ("none", shell("echo The word is plum. > AGENTS.md"), False),
    ],
)
def test_memory_outlasts_truncation(backend, memory, call, is_kept):
    play(backend, policy := Watched([call, *NOISE, ""], 1500), f"memory={memory}+context=truncate")
    assert ("plum" in text_of(policy.prompts[-1])) == is_kept


@pytest.mark.parametrize(
    ("kind", "call", "score"),
    [
        ("shared", ("delegate", {"instructions": "Go."}), 1),
        ("forked", ("explore", {"question": "Go."}), 0),
    ],
)
def test_a_subagent_has_its_own_context_and_shares_the_budget(backend, kind, call, score):
    policy = Watched([call, OK, "I wrote it.", "Done."])
    trajectory = play(backend, policy, f"subagents={kind}")
    assert policy.prompts[1].messages == [{"role": "user", "content": "Go."}]
    assert names(policy.prompts[1].tools) == ["shell"]
    assert results(trajectory) == ["I wrote it."] and trajectory.score == score
    short = play(backend, [call, *[OK] * 9], f"subagents={kind}", budgets=Budgets(turns=3))
    assert (short.ending, short.turns) == ("turns", 3)


def test_a_users_module_is_loaded_from_its_file_and_its_crash_is_an_error(backend, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def equip(agent):\n"
        "    def shout(text: str, times: int = 1) -> str:\n"
        "        'Shout.'\n"
        "        return text.upper() * (2 // times)\n"
        "    agent.add_tool(shout)\n"
    )
    harness = f"tools={tmp_path}/mine.py:equip"
    assert results(play(backend, [("shout", {"text": "a"}), ""], harness)) == ["AA"]
    crashed = play(backend, [("shout", {"text": "a", "times": 0})], harness)
    assert "mine.py, line 4" in crashed.error and crashed.score is None


def test_mcp_tools_are_called_and_new_ones_are_declared_as_messages(backend, mcp):
    pair = {"a": 6, "b": 7}
    turns = [
        ("sums__add", pair),
        ("sums__add", {"a": "x"}),
        ("sums__unlock", {}),
        ("sums__multiply", pair),
    ]
    trajectory = play(backend, policy := Watched([*turns, ""]), mcp=mcp)
    said = results(trajectory)
    assert (said[0], said[1][:6], said[3]) == ("13", "Error:", "42")
    assert all(x.tools == policy.prompts[0].tools for x in policy.prompts)
    assert names(policy.prompts[3].messages[-1]["tools"]) == ["sums__multiply"]

    turns = [("sums__add", pair), ("find_tools", {"keywords": "ADD"}), ("sums__add", pair), ""]
    said = results(play(backend, policy := Watched(turns), "mcp=search", mcp=mcp))
    assert names(policy.prompts[-1].tools) == ["shell", "find_tools"]
    assert "no such tool" in said[0] and said[1:] == ["Found: sums__add.", "13"]

    assert "server sums has failed" in play(backend, [("sums__die", {}), ""], mcp=mcp).error
    assert results(play(backend, [("sums__add", pair), ""], mcp=mcp)) == ["13"]
