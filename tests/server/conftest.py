import pytest

import k3jax
from benchmarks.serving.servers import started
from k3jax.text.tokenizer import byte_tokenizer
from tests.helpers import toy_model
from tests.server.clients import FLAGS, KEY, OTHER_KEY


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
    with started(
        f"--model={folder}", f"--api_key={KEY}", f"--api_key={OTHER_KEY}", *FLAGS
    ) as server:
        yield server.wait()
        assert "Traceback" not in server.output()


@pytest.fixture(scope="session")
def client(server):
    return server.client(KEY)
