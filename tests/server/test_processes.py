"""One server on two processes, from a packed checkpoint that has no tokenizer."""

import contextlib
import os

import pytest

from benchmarks.serving.routers import free_port
from benchmarks.serving.servers import started
from tests.helpers import GOLDEN, golden
from tests.server.clients import call, eventually, send

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--mesh=expert=2,context=2"], marks=pytest.mark.ci),
        ["--mesh=context=4", "--noprefix_cache"],
    ],
)
def test_two_processes_give_moonshots_ids_and_stop_together(flags):
    expected = golden("k3-mxfp4")[1]
    common = [f"--model={GOLDEN / 'k3-mxfp4'}", "--dtype=float32", "--slots=1"]
    common += ["--prefill_chunk=48", "--hash_block_size=8", "--context=40000", *flags]
    common += [f"--coordinator_address=127.0.0.1:{free_port()}", "--num_processes=2"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(started(*common, f"--process_id={rank}", environment=environment))
            for rank in range(2)
        )
        options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        # This takes two frames between the processes, and is cancelled on both.
        long = send(first.wait(), "/v1/completions", options | {"prompt": [1] * 34_000})
        eventually(lambda: first.metric("k3jax_requests_running"))
        long.close()
        eventually(lambda: not first.metric("k3jax_requests_running"))
        for is_cached in (False, "--noprefix_cache" not in flags):
            body = options | {"prompt": expected["input_ids"].tolist()}
            _, answer = call(first, "/v1/completions", body)
            assert [x["token_ids"] for x in answer["choices"]] == expected["greedy_ids"].tolist()
            assert bool(answer["usage"]["prompt_tokens_details"]["cached_tokens"]) == is_cached
        # With no seed, too, the processes must draw alike, or the scores are of no one reply.
        body = options | {"prompt": [1, 2], "temperature": 1, "logprobs": 0}
        [drawn] = call(first, "/v1/completions", body)[1]["choices"]
        body |= {"prompt": [1, 2, *drawn["token_ids"]], "max_tokens": 0, "echo": True}
        [scored] = call(first, "/v1/completions", body)[1]["choices"]
        want = scored["logprobs"]["token_logprobs"][2:]
        assert drawn["logprobs"]["token_logprobs"] == pytest.approx(want, abs=1e-3)
        assert call(first, "/v1/completions", {"prompt": "Hi"})[0] == 400
        second.process.terminate()
        for server in (first, second):
            assert server.process.wait(120) == 0, server.output()
