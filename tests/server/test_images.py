"""Images through a real server, and in the terminal chat."""

import base64
import io
import os

import anthropic
import numpy as np
import openai
import PIL.Image
import pytest

import k3jax
from benchmarks.serving.routers import free_port
from benchmarks.serving.servers import started
from k3jax.cli.main import main
from k3jax.model.images import preprocess
from k3jax.text.tokenizer import byte_tokenizer
from tests.helpers import toy_model
from tests.server.clients import call

TOKENIZER = byte_tokenizer()
PARTS = {"layers": "S", "experts": 0, "index_topk": 16, "vocab_size": 512, "vision_layers": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = toy_model(**PARTS, image_id=TOKENIZER.image_id, image_patch_limit=64)
    path = tmp_path_factory.mktemp("seeing") / "toy"
    k3jax.save(model, path, tokenizer=TOKENIZER, dtype="float32")
    return path


@pytest.fixture(scope="module")
def server(folder):
    with started(
        f"--model={folder}", "--slots=1", "--prefill_chunk=24", "--context=1024"
    ) as server:
        yield server.wait()
        assert "Traceback" not in server.output()


def png(seed, size=(60, 90)):
    file, rng = io.BytesIO(), np.random.default_rng(seed)
    PIL.Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)).save(file, "PNG")
    return file.getvalue()


def part(source):
    is_file = isinstance(source, bytes)
    url = "data:image/png;base64," + base64.b64encode(source).decode() if is_file else source
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def chat(server, messages, effort="none"):
    options = {"temperature": 0, "max_tokens": 6, "extra_body": {"return_token_ids": True}}
    create = server.client().chat.completions.create
    return create(model="toy", messages=messages, reasoning_effort=effort, **options)


def test_an_image_is_the_same_by_all_three_routes(server):
    def counts(files):
        first, second = (part(x)["image_url"]["url"] for x in files)
        sources = [
            {"type": "base64", "media_type": "image/png", "data": x.partition(",")[2]}
            for x in (first, second)
        ]
        use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        blocks = [[{"type": "image", "source": x}] for x in sources]
        result = {"type": "tool_result", "tool_use_id": "a", "content": blocks[1]}
        turns = zip(("user", "assistant", "user"), (blocks[0], [use], [result]), strict=True)
        claude = anthropic.Anthropic(base_url=server.url, api_key="none")
        message = claude.messages.create(
            model="toy", max_tokens=1, messages=[{"role": r, "content": c} for r, c in turns]
        ).usage
        parts = [
            [{"type": "input_image", "image_url": x, "detail": "auto"}] for x in (first, second)
        ]
        items = [
            {"role": "user", "content": parts[0]},
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": parts[1]},
        ]
        usage = (
            server.client().responses.create(model="toy", input=items, max_output_tokens=1).usage
        )
        assert message.input_tokens + message.cache_read_input_tokens == usage.input_tokens
        return (
            usage.input_tokens,
            message.cache_read_input_tokens,
            usage.input_tokens_details.cached_tokens,
        )

    files = png(7), png(8, (40, 30))
    messages = [
        {"role": "user", "content": [part(files[0])]},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]},
        {"role": "tool", "tool_call_id": "a", "content": [part(files[1])]},
    ]
    length = chat(server, messages, None).usage.prompt_tokens
    cached = chat(server, messages, None).usage.prompt_tokens_details.cached_tokens
    assert counts(files) == (length, cached, cached) and cached > length - 64
    assert counts([png(9), files[1]])[1] < cached
    assert call(server, "/tokenize", {"messages": messages})[1]["count"] == length + 3


def test_images_go_with_their_calls_and_text_takes_none(server, folder):
    files = [png(0, (1500, 1500)), png(1), png(2, (28, 29))]  # The first is over 4 MiB.
    calls = [
        {"id": x, "type": "function", "function": {"name": "look", "arguments": "{}"}} for x in "ab"
    ]
    messages = [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "<|kimi_image_placeholder|><|media_pad|>"},
                part(files[0]),
            ],
        },
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [part(files[2])]},
        {"role": "tool", "tool_call_id": "a", "content": [part(files[1])]},
    ]
    reply = chat(server, messages, "medium")
    prompt = reply.prompt_token_ids
    text = TOKENIZER.decode(prompt)
    assert prompt.count(TOKENIZER.image_id) == 3 and "thinking_effort=medium" in text
    assert text.index("image 1500x1500<") < text.index("image 90x60<") < text.index("image 29x28<")
    assert reply.usage.prompt_tokens == len(prompt) - 3 + (16 + 12 + 2) - 3  # Less the reply's tag.
    [wanted] = k3jax.generate(k3jax.load(folder), [prompt], 6, images=[files], stop_ids=())
    assert reply.choices[0].token_ids == wanted


def test_what_is_not_a_data_url_of_an_image_is_refused(server, tmp_path):
    (tmp_path / "a.png").write_bytes(png(0))
    for role, parts, message in [
        ("user", [part(f"{server.url}/chat.css")], "never fetches"),
        ("user", [part(str(tmp_path / "a.png"))], "must be a data URL"),
        ("user", [part(png(0)[:200])], "cut short"),
        ("user", [{"type": "image_url"}], "An image part must be like"),
        ("user", [part(png(0))] * 99, "maximum context length"),
        ("system", [part(png(0))], "only a user's or a tool's"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            chat(server, [{"role": role, "content": parts}])


@pytest.mark.parametrize(
    ("size", "total"),
    [((29, 28), 10), ((640, 480), 422), ((1920, 1080), 2701), ((10_000, 100), 777)],
)
def test_an_image_costs_what_it_does_at_moonshot(size, total, outside_data):
    tokenizer = k3jax.load_tokenizer(outside_data / "golden" / "released" / "tokenizer")
    messages = [{"role": "user", "content": [{"type": "image", "image": PIL.Image.new("L", size)}]}]
    prompt, [image] = tokenizer.encode_chat_with_images(messages)
    request = k3jax.Request(prompt, images=[preprocess(image, k3jax.ModelConfig(vision_layers=1))])
    assert request.length - len(tokenizer.encode_chat([{"role": "user", "content": ""}])) == total


def test_the_terminal_chat_shows_the_model_an_image(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "my photo.png").write_bytes(png(1))
    typed = f"/image {tmp_path}/none.png\n/image '{tmp_path}/my photo.png'\nWhat?\nAnd?\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    monkeypatch.setattr("k3jax.cli.chat.keep_programs_on_disk", lambda: None)
    engines = []

    def engine(model, **options):
        engines.append(k3jax.Engine(model, **options, prefill_chunk=24, context=1024))
        return engines[0]

    monkeypatch.setattr("k3jax.cli.chat.Engine", engine)
    assert main(["chat", str(folder), "--max_new_tokens=2", "--thinking_effort=none"]) == 0
    assert "none.png cannot be read" in capsys.readouterr().out
    assert engines[0].runner.images.encoded == 1


@pytest.mark.slow
def test_two_processes_share_a_large_image(tmp_path):
    model, file = toy_model(**PARTS, image_id=TOKENIZER.image_id), png(0, (1200, 1200))
    k3jax.save(model, tmp_path / "toy", tokenizer=TOKENIZER, dtype="float32")
    flags = [f"--model={tmp_path / 'toy'}", "--slots=1", "--context=4096", "--mesh=data=2,tensor=2"]
    flags += [f"--coordinator_address=127.0.0.1:{free_port()}", "--num_processes=2"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    with (
        started(*flags, "--process_id=0", environment=environment) as first,
        started(*flags, "--process_id=1", environment=environment),
    ):
        reply = chat(first.wait(), [{"role": "user", "content": [part(file)]}])
    [wanted] = k3jax.generate(model, [reply.prompt_token_ids], 6, images=[[file]], stop_ids=())
    assert reply.choices[0].token_ids == wanted


@pytest.mark.slow
@pytest.mark.ci
def test_the_page_sends_an_image(server, tab, tmp_path):
    (tmp_path / "a.png").write_bytes(png(1))
    tab.goto(server.url)
    with tab.expect_file_chooser() as chooser:
        tab.click("#attach")
    chooser.value.set_files([tmp_path / "a.png"] * 2)
    tab.locator("#attached button").nth(1).click()
    tab.fill("#input", "What?")
    tab.click("#settings summary")
    tab.fill("#limit", "2")
    tab.click("#send")
    wanted = chat(
        server,
        [{"role": "user", "content": [part(png(1)), {"type": "text", "text": "What?"}]}],
        None,
    )
    assert tab.text_content(".usage").startswith(f"{wanted.usage.prompt_tokens} prompt tokens")
    assert tab.locator(".user img").evaluate("image => image.naturalWidth") == 90
    assert not tab.locator("#attached img").count()
