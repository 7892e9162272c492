"""`k3jax agent` and `k3jax tasks`, with endpoints on loopback."""

import json
import subprocess
import sys
import threading
import time

import pytest

from k3jax.agents.endpoint import Endpoint
from k3jax.agents.policy import ContextFull, Conversation, Sampling
from k3jax.agents.tasks import Task, write_task
from k3jax.agents.verifiers import Verifier
from k3jax.cli import agent
from k3jax.cli.main import main
from k3jax.data.conversations import encode_conversations
from k3jax.data.store import TRAINED
from k3jax.text.tokenizer import byte_tokenizer
from tests.agents.doubles import HAS_OK, calling, endpoint
from tests.agents.test_judge import by_stars, judging, reasoning_on


def knows_only_the_shell(request):
    if request["messages"][-1]["role"] == "tool":
        return {"content": "Déjà fait.", "reasoning_content": "It worked."}
    return calling("shell", {"command": "echo ok > ok"})


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("one", "two"):
        write_task(Task(name=name, objective="Write ok.", hidden=HAS_OK), f"tasks/{name}")
    return tmp_path / "tasks"


def report(folder):
    return json.loads((folder / "report.json").read_text())["harnesses"]


def test_success_is_reported_by_harness_and_fine_tuning_reads_the_successes(
    tasks, capsys, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "for another host")
    with endpoint(knows_only_the_shell) as server:
        assert main(["agent", f"--url={server.url}", "--tasks=tasks", "--samples=3"]) == 0
    (output,) = (tasks.parent / "trajectories").iterdir()
    rates = {name: (x["episodes"], x["success"]) for name, x in report(output).items()}
    assert rates == {"minimal": (6, 1), "terminal": (6, 0), "pair": (6, 0), "assistant": (6, 0)}
    assert ["minimal", "6", "100.0%"] in [
        x.split()[:3] for x in capsys.readouterr().out.split("\n")
    ]
    assert server.keys == {"Bearer none"}

    tokenizer = byte_tokenizer()
    encoded = list(encode_conversations([output / "successes.jsonl"], tokenizer, thinking=True))
    taught = tokenizer.decode(encoded[0][encoded[0] >= TRAINED] & ~TRAINED)
    assert len(encoded) == 6 and "Write ok." not in taught
    assert all(text in taught for text in ("echo ok > ok", "It worked.", "Déjà fait."))


def test_an_endpoint_needs_no_jax(tasks):
    code = "import sys; from k3jax.cli.main import main; sys.exit(main() or 'jax' in sys.modules)"
    with endpoint(knows_only_the_shell) as server:
        flags = ["agent", f"--url={server.url}", "--tasks=tasks", "--harness=minimal"]
        subprocess.run([sys.executable, "-c", code, *flags], check=True)


def test_errors_are_counted_apart_and_fail_the_command(tasks, capsys):
    write_task(Task(name="x", objective="x", hidden=Verifier("1 / 0")), tasks / "broken")
    with endpoint(knows_only_the_shell) as server:
        flags = [f"--url={server.url}", "--tasks=tasks", "--harness=minimal", "--output=out"]
        assert main(["agent", *flags]) == 1
    row = report(tasks.parent / "out")["minimal"]
    assert (row["episodes"], row["success"], row["errors"]) == (3, 1, 1)
    assert "broken/hidden.py, line 1 with ZeroDivisionError" in capsys.readouterr().err


def test_a_judge_compares_harnesses_on_the_files_that_they_leave(tasks):
    write_task(Task(name="x", objective="Write stars.", deliverables=("poem",)), "judged")

    def poet(request):
        is_first = request["messages"][-1]["role"] == "user"
        return calling("shell", {"command": "echo '***' > poem"}) if is_first else "Done."

    with endpoint(poet) as policy, endpoint(judging(by_stars)) as judge:
        flags = [
            f"--url={policy.url}",
            f"--judge_url={judge.url}",
            "--tasks=judged",
            "--output=out",
        ]
        assert main(["agent", *flags, "--harness", "minimal", "pair"]) == 0
    assert [x["win_rate"] for x in report(tasks.parent / "out").values()] == [1, 0]


def test_void_games_are_counted_and_an_answer_with_no_other_has_no_score(tasks, capsys):
    write_task(Task(name="x", objective="Write stars."), "judged")

    def poet(request):
        return "*" * {"shell": 1, "exec_command": 2}.get(request["tools"][0]["function"]["name"], 3)

    with endpoint(poet) as policy, endpoint(reasoning_on("***", 10**6)) as judge:
        flags = [f"--url={policy.url}", f"--judge_url={judge.url}", "--tasks=judged"]
        flags += ["--output=out", "--harness", "minimal", "terminal", "pair"]
        assert main(["agent", *flags]) == 1
    rows = report(tasks.parent / "out").values()
    found = [(x["win_rate"], x["void_games"], x["errors"]) for x in rows]
    assert found == [(0, 2, 0), (1, 2, 0), (None, 4, 1)]
    assert "no verdict in 4 game(s)" in capsys.readouterr().out


def test_two_commands_never_share_an_output_folder(tasks, capsys, monkeypatch):
    open_policy = agent._open_policy

    def overtaken(*arguments):
        monkeypatch.setattr(agent, "_open_policy", open_policy)
        assert main([*flags, "--tasks=tasks/one", "--output=out"]) == 0
        return open_policy(*arguments)

    monkeypatch.setattr(agent, "_open_policy", overtaken)
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    with endpoint(knows_only_the_shell) as server:
        flags = ["agent", f"--url={server.url}", "--harness=minimal"]
        assert main([*flags, "--tasks=tasks/two", "--output=out"]) == 1
        assert [main([*flags, f"--tasks=tasks/{x}"]) for x in ("one", "two")] == [0, 0]
    assert "Another command has begun to write out" in capsys.readouterr().err
    written = {"out": "one", "trajectories/now": "one", "trajectories/now-2": "two"}
    for folder, task in written.items():
        assert json.loads((tasks.parent / folder / "successes.jsonl").read_text())["task"] == task


def test_a_flag_that_has_no_effect_is_named(tasks, capsys, caplog):
    assert main(["agent", "--model=m", "--name=n", "--tasks=tasks"]) == 1
    assert "--name and --api_key are for --url" in capsys.readouterr().err
    with endpoint(lambda request: "Done.") as server:
        flags = ["agent", f"--url={server.url}", "--tasks=tasks/one", "--harness=minimal"]
        assert main([*flags, "--count=5", "--judge_model=j", "--sandbox_template=t"]) == 0
        assert main([*flags, f"--judge_url={server.url}"]) == 0
    named = [message.split()[0] for message in caplog.messages]
    assert named == ["--count", "judge_model", "sandbox_template", "--judge_url"]


@pytest.mark.parametrize(("owner", "counts"), [("k3jax", (2, 1)), ("someone", (1, 2))])
def test_a_late_tool_is_a_message_only_to_servers_that_know_such(owner, counts):
    tool = {"type": "function", "function": {"name": "f"}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "system", "tools": [tool]}]
    with endpoint(lambda request: "Hello.", owner=owner) as server:
        Endpoint(server.url).reply(Conversation([tool], messages), Sampling(), 9)
    assert (len(server.requests[0]["messages"]), len(server.requests[0]["tools"])) == counts


def test_a_limit_that_does_not_fit_is_dropped_and_a_full_context_is_no_error():
    def answer(request):
        fits = "max_completion_tokens" not in request and len(request["messages"]) < 2
        return "Hello." if fits else (400, "This exceeds the context length.")

    hello = {"role": "user", "content": "Hi"}
    with endpoint(answer) as server:
        policy = Endpoint(server.url)
        assert policy.reply(Conversation([], [hello]), Sampling(), 9).tokens == 7
        with pytest.raises(ContextFull):
            policy.reply(Conversation([], [hello, hello]), Sampling(), 9)


def test_odd_replies_are_taken_and_parallel_bounds_the_episodes(tasks):
    alone, overlaps = threading.Lock(), []

    def odd(request):
        overlaps.append(alone.locked())
        with alone:
            time.sleep(0.02)
        if request["messages"][-1]["role"] == "user":
            return calling("read_file", {"path": "\ud83d"})
        return {"content": [{"type": "text", "text": "Done."}]}

    with endpoint(odd, usage={"total_tokens": 3}) as server:
        flags = [f"--url={server.url}", "--tasks=tasks", "--harness=pair", "--output=out"]
        assert main(["agent", *flags, "--parallel=1", "--samples=4"]) == 0
    assert overlaps == [False] * 16 and report(tasks.parent / "out")["pair"]["tokens"] > 0


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--tasks=nowhere", "There is no task in nowhere"),
        ("--tasks=sample:chess", "only sample:edit"),
        ("--tasks=tasks --harness=huge", "neither a preset"),
        ("--tasks=tasks --output=tasks", "is not empty"),
        ("--tasks=tasks --samples=0", "must be positive"),
        ("--tasks=tasks --mcp=none.json", "is missing"),
        ("--tasks=judged", "give --judge_url"),
        ("--tasks=tasks", "serves a, b; name the one"),
        ("--tasks=tasks --url=localhost:1", "must be a URL"),
        ("--tasks=tasks --url=URL/wrong", "often in /v1"),
    ],
)
def test_bad_input_ends_in_a_sentence(tasks, capsys, flags, said):
    write_task(Task(name="x", objective="x"), "judged")
    with endpoint(knows_only_the_shell, models="ab") as server:
        assert (
            main(["agent", f"--url={server.url}", *flags.replace("URL", server.url).split()]) == 1
        )
    assert said in capsys.readouterr().err and not server.requests


def test_written_tasks_run_as_their_family_does(tasks):
    assert main(["tasks", "sample:repair", "written", "--count=2"]) == 0
    prompts = []
    for source in ("written", "sample:repair"):
        with endpoint(lambda request: "Done.") as server:
            flags = [f"--tasks={source}", "--count=2", f"--output=out{len(prompts)}"]
            assert main(["agent", f"--url={server.url}", *flags]) == 0
        prompts.append(sorted(map(json.dumps, server.requests)))
    assert prompts[0] == prompts[1] and len(prompts[0]) == 8
