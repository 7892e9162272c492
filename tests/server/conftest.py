import shutil

import anthropic
import pytest
from playwright.sync_api import sync_playwright

import k3jax
from benchmarks.serving.servers import started
from k3jax.text.tokenizer import byte_tokenizer
from tests.helpers import toy_model
from tests.server.clients import FLAGS, KEY, OTHER_KEY, QUIET, SCRIPTED


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A model with random weights, in which id 300 makes a NaN."""
    model = toy_model(vocab_size=512, layers="KM")
    model.embedding[...] = model.embedding[...].at[300].set(float("nan"))
    model.head[...] = model.head[...].at[:, 300].set(0)
    path = tmp_path_factory.mktemp("served") / "toy"
    k3jax.save(model, path, tokenizer=byte_tokenizer(), dtype="float32")
    return path


@pytest.fixture(scope="session")
def server(folder):
    keys = f"--api_key={KEY}", f"--api_key={OTHER_KEY}"
    with started(f"--model={folder}", *keys, *FLAGS, script=SCRIPTED) as server:
        yield server.wait()
        assert "Traceback" not in server.output()


@pytest.fixture(scope="session")
def client(server):
    return server.client(KEY)


@pytest.fixture(scope="session")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def tab(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors
