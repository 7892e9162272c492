"""The examples of docs/extending.md, run as they are written."""

import contextlib
import json
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import k3jax
from k3jax import layers
from k3jax.errors import UserError
from k3jax.model import sublayer
from k3jax.model.trees import named_leaves
from k3jax.training import supervised
from k3jax.training.metrics import read_metrics
from k3jax.training.step import loss_and_gradients
from tests.helpers import ROOT, TOY, assert_trees_close, toy_batch, toy_model
from tests.training.workspace import PLAY

OWN_KINDS = {"layers": "RR", "feed_forward": "DZ"}


class Wandb(types.ModuleType):
    def init(self, project, config):
        self.config, self.lines = json.loads(json.dumps(config)), {}
        return contextlib.nullcontext(self)

    def log(self, line, step):
        self.lines[step] = line


@pytest.fixture(scope="module")
def page():
    """The names that the page defines."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "wandb", Wandb("wandb"))
        exec("\n".join(blocks), names := {})
    yield types.SimpleNamespace(**names)
    for kind in sublayer.KINDS.keys() - set(sublayer.BUILT_IN):
        del sublayer.KINDS[kind]


def job(folder, **model):
    (folder / "play.txt").write_text(PLAY[:20_000])
    config = k3jax.get_config()
    config.model.update(TOY | {"vocab_size": None} | model)
    config.data.update(train=str(folder / "play.txt"), batch_size=4, sequence_length=32)
    config.update(steps=6, log_every=1)
    config.eval.max_tokens = 64
    return config


def test_own_sublayers_and_losses_train_report_save_load_and_generate(page, tmp_path):
    def both(model, batch):
        loss, output = page.with_z_loss(model, batch)
        output.metrics["plain"] = -k3jax.weighted_mean(output.logprobs, batch)
        return loss + 0.1 * output.losses["router_z"], output

    config = job(tmp_path, **OWN_KINDS)
    config.accumulation_steps, config.optimizer.learning_rate = 2, 0.02
    trained = page.train_and_report(config, tmp_path / "run", loss_fn=both).model
    lines = read_metrics(tmp_path / "run" / "metrics.jsonl")
    assert list(page.wandb.lines.values()) == lines and len(lines) == 6
    for line in lines:
        total = line["plain"] + 1e-4 * line["z_loss"] + 0.1 * line["router_z"]
        assert line["loss"] == pytest.approx(total, abs=1e-5)
    assert lines[-1]["plain"] < lines[0]["plain"] - 1
    assert lines[-1]["router_z"] < 0.7 * lines[0]["router_z"]
    assert np.asarray(trained.stack.moe_z.body.router.bias[...]).any()  # It is still balanced.
    with pytest.raises(UserError, match="loss_fn"):
        k3jax.train(config, tmp_path / "run")

    k3jax.save(trained, tmp_path / "export", dtype="float32")
    assert json.loads((tmp_path / "export" / "config.json").read_text())["model_type"] == "k3jax"
    model = k3jax.load(tmp_path / "export")
    for loaded in (model, k3jax.load(tmp_path / "run")):
        assert_trees_close(loaded, trained, 0)
    assert len(k3jax.generate(model, [[70, 71]], 3, stop_ids=())[0]) == 3


def test_rotary_attention_is_the_textbooks_and_keeps_documents_apart(page):
    body = next(toy_model(**OWN_KINDS).sublayers(1))[1]
    x = np.random.default_rng(0).normal(size=(1, 12, 32)).astype(np.float32)
    got = jax.jit(lambda body: body(x, layers.BatchInfo(np.array([[1] * 5 + [2] * 7])), {}).y)(body)

    q, k, v = (x[0, 5:] @ np.asarray(body.qkv[...])).reshape(7, 3, 2, 8).swapaxes(0, 1)
    turns = np.exp(1j * np.arange(7)[:, None, None] * 1e4 ** -(np.arange(4) / 4))
    q, k = ((z[..., :4] + 1j * z[..., 4:]) * turns for z in (q, k))
    weights = np.exp(np.einsum("thk,shk->hts", q, k.conj()).real / 8**0.5) * np.tri(7)
    want = np.einsum("hts,shk->thk", weights / weights.sum(-1, keepdims=True), v).reshape(7, 16)
    np.testing.assert_allclose(got[0, 5:], want @ np.asarray(body.output.kernel[...]), atol=1e-5)


def test_the_recurrent_example_keeps_documents_apart(page):
    body = next(toy_model(layers="G").sublayers(0))[1]
    x = np.random.default_rng(0).normal(size=(1, 12, 32)).astype(np.float32)
    run = jax.jit(lambda x, ids: body(x, layers.BatchInfo(ids), {}).y)
    packed = run(x, np.array([[1] * 5 + [2] * 7]))
    np.testing.assert_allclose(packed[:, 5:], run(x[:, 5:], None), atol=1e-6)


def test_a_loss_may_do_any_arithmetic_on_one_device_and_is_told_what_several_need(page):
    def across_rows(model, batch):
        loss, output = k3jax.next_token_loss(model, batch)
        pooled, ahead = output.hidden.mean(1), jnp.arange(64.0)[jnp.roll(batch.targets, -1, 1)]
        return loss + (pooled @ pooled.T).mean() + (ahead * output.logprobs).mean(), output

    def trace(loss_fn, devices):
        with jax.set_mesh(k3jax.make_mesh(jax.devices()[:devices])):
            batches = {name: x[None] for name, x in toy_batch().items()}
            run = jax.jit(loss_and_gradients, static_argnums=2)
            return run.eval_shape(toy_model(layers="M"), batches, loss_fn).loss.shape

    assert trace(across_rows, 1) == trace(page.with_similarity_loss, 2) == ()
    with pytest.raises(UserError, match="auto_axes"):
        trace(across_rows, 2)


def test_the_engine_caches_own_states_and_entries_beside_mlas(page):
    @layers.register("mean", letter="A", role="attention")
    class MeanOfThePast(layers.Sublayer):
        """It has a state, and two key heads for its four query heads."""

        def __init__(self, config, key):
            self.query = layers.matrix(key, config.width, config.width)

        def __call__(self, x, info, cache):
            sums = jnp.cumsum(x * info.real(x)[..., None], axis=1)
            if info.is_cached:
                sums += layers.read_state(cache, "sum", info)[:, None]
                cache = layers.write_states(cache, {"sum": sums[:, -1]}, info)
            q = layers.project(x, self.query).reshape(*x.shape[:2], 4, 8)
            k, v = jnp.split(x.reshape(q.shape), 2, axis=2)
            out, cache = layers.attention(q, k, v, info, cache)
            mean = sums / (info.positions(x)[..., None] + 1)
            return layers.SublayerOutput(mean + out.reshape(x.shape), cache)

        @classmethod
        def states(cls, config):
            return {"sum": layers.State((config.width,), "float32")}

        @classmethod
        def entry_width(cls, config):
            return config.width

    model = toy_model(layers="RMAGR", experts=0)
    prompt = np.random.default_rng(0).integers(64, size=70).tolist()
    engine = k3jax.Engine(model, slots=1, context=128, prefill_chunk=16, hash_block_size=16)
    for is_again in (False, True):
        [done] = engine.generate([k3jax.Request(prompt, max_new_tokens=5)])
        assert bool(done.cached_tokens) == is_again
        logprobs = jax.nn.log_softmax(model([prompt + done.ids]))[0, 69:-1]
        assert done.ids == logprobs.argmax(-1).tolist()
        np.testing.assert_allclose([x.logprob for x in done.scores], logprobs.max(-1), atol=1e-4)
    with pytest.raises(UserError, match=r"\['sum'\] cannot be rolled back"):
        k3jax.Engine(toy_model(layers="A", experts=0), slots=1, context=64, speculate="ngram")


def test_a_sublayers_loss_has_autodiffs_gradient_on_a_mesh_too(page):
    def only_router_loss(model, batch):
        output = model.forward(batch)
        return output.losses["router_z"], output

    def results(**changes):
        model = toy_model(layers="MM", feed_forward="ZZ", **changes)
        batches = {name: x[None] for name, x in toy_batch().items()}
        run = jax.jit(loss_and_gradients, static_argnums=2)
        return jax.device_get(run(model, batches, only_router_loss)[:2])

    want = results(remat="none")
    assert want[1]["stack.moe_z.body.router.weight"].all() and want[1]["embedding"].any()
    with jax.set_mesh(k3jax.make_mesh(data=2, fsdp=2, tensor=2)):
        assert_trees_close(results(), want, 1e-4)


def test_a_loop_of_ones_own_gives_the_trainers_losses_and_a_sweep_compiles_once(
    page, tmp_path, monkeypatch, caplog
):
    seen, batches = [], supervised.training_batches
    monkeypatch.setattr(
        supervised, "training_batches", lambda *a: (seen.append(x) or x for x in batches(*a))
    )
    config = job(tmp_path, layers="KM")
    trained = k3jax.train(config, tmp_path / "run").model
    model, losses = page.train(
        k3jax.create_model(trained.config), [k3jax.Batch(**x) for x in seen], steps=6
    )
    want = [line["loss"] for line in read_metrics(tmp_path / "run" / "metrics.jsonl")]
    np.testing.assert_allclose(losses, want, atol=1e-4)
    biases = [named_leaves(x)["stack.moe.body.router.bias"] for x in (model, trained)]
    np.testing.assert_allclose(*biases, atol=5e-3)

    config.steps, config.optimizer.learning_rate, config.optimizer.warmup_fraction = 4, 1e-3, 0.5
    with jax.log_compiles():
        k3jax.train(config, tmp_path / "other")
        jax.jit(lambda x: x + 1)(0)
    assert re.findall(r"Compiling jit\((\S+)\)", caplog.text) == ["<lambda>"]
    rates = [line["learning_rate"] for line in read_metrics(tmp_path / "other" / "metrics.jsonl")]
    assert rates == pytest.approx([5e-4, 1e-3, 5.5e-4, 1e-4])


def test_a_sublayers_constants_get_no_gradient_whatever_their_dtype(page):
    @layers.register("shuffle", letter="U", role="attention")
    class Shuffle(layers.Sublayer):
        def __init__(self, config, key):
            self.order = nnx.Variable(jnp.arange(config.width)[::-1])
            self.scale, self.bias = nnx.Variable(jnp.ones(())), nnx.Param(jnp.zeros(config.width))

        def __call__(self, x, info, cache):
            y = self.scale[...] * x[..., self.order[...]] + self.bias[...]
            return layers.SublayerOutput(y, statistics={"peak": y.max()})

        @classmethod
        def statistics(cls, config):
            return {"peak": layers.Statistic((), jnp.float32, "max")}

    model = jax.eval_shape(lambda: k3jax.create_model(k3jax.ModelConfig(**TOY | {"layers": "U"})))
    batches = {name: x[None] for name, x in toy_batch().items()}
    names = jax.eval_shape(loss_and_gradients, model, batches).gradients
    assert [name for name in names if "shuffle.body" in name] == ["stack.shuffle.body.bias"]


def test_mistakes_in_a_sublayer_are_named(page):
    def trace(call, **declared):
        members = {"__init__": lambda self, config, key: None, "__call__": call, **declared}
        kind = type("Mine", (layers.Sublayer,), members)
        layers.register("mine", letter="X", role="attention")(kind)
        jax.eval_shape(lambda: k3jax.create_model(config())([[1, 2]]))

    def config():
        return k3jax.ModelConfig(**TOY | {"layers": "X"})

    with pytest.raises(UserError, match="import the file that registers it"):
        config()
    with pytest.raises(UserError, match="must return a SublayerOutput"):
        trace(lambda self, x, **_: x)
    with pytest.raises(UserError, match=r"returned the losses \['extra'\], but its class declares"):
        trace(lambda self, x, **_: layers.SublayerOutput(x, losses={"extra": x.sum()}))
    for held, message in [
        (lambda: np.ones(3), "Mine.held is a bare array"),
        (lambda: jnp.ones(3), "Mine.held is a bare array"),
        (lambda: nnx.Dropout(0.1, rngs=nnx.Rngs(0)), "random state"),
    ]:
        with pytest.raises(UserError, match=message):
            trace(None, __init__=lambda self, *_, held=held: setattr(self, "held", held()))
    with pytest.raises(UserError, match=r"only if info\.is_cached"):
        trace(lambda self, x, info, cache: layers.read_state(cache, "h", info))
    trace(
        lambda self, x, info, cache: layers.SublayerOutput(x, cache),
        states=classmethod(lambda *_: {"h": layers.State((2,), jnp.float32)}),
    )
    with pytest.raises(UserError, match=r"did not update \['h'\]"):
        k3jax.generate(toy_model(layers="X"), [[1]])
    with jax.set_mesh(k3jax.make_mesh(context=2)), pytest.raises(UserError, match="needs whole"):
        k3jax.create_model(config())
    with pytest.raises(UserError, match="K stands for kda already"):
        layers.register("other", letter="K", role="attention")
    with pytest.raises(UserError, match="built in"):
        layers.register("kda", letter="Q", role="attention")
