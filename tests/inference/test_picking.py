"""On a GPU, the host picks one of three sampling programs. Elsewhere one decides for itself."""

import jax
import numpy as np
import pytest

import k3jax
from k3jax.inference import picking, programs
from k3jax.inference.programs import PICKS_ON_GPUS
from tests.helpers import assert_trees_close
from tests.inference.toy_engine import SIZES, ids, model_with_a_nan, plain_reply, request


def test_a_gpus_programs_have_no_conditional_and_pick_the_same_tokens():
    logits = np.random.default_rng(0).normal(size=(4, 1, 64)).astype(np.float32)
    latest, counts = np.zeros((4, 2), np.int32), np.zeros((4, 64), np.int32)
    records, banned = (
        picking.SlotRecords(latest, counts, logits[::-1, 0]),
        np.zeros((4, 1, 2), np.int32),
    )
    table = picking.write_table(4, 1, {})
    floats = table.view(np.float32)
    table[:, picking.COUNT], table[:, picking.SLOT], table[:, picking.SEED] = 1, range(4), range(4)
    table[2, picking.IS_BIASED], table[3, picking.IS_MASKED], banned[3] = 1, 1, 0x55555555
    floats[:, picking.TEMPERATURE], floats[:, picking.REPETITION] = [0, 9, 1, 1], 1
    run, arrays = jax.jit(picking._pick_rows, static_argnums=0), (records, logits, banned, table)
    for name in reversed(PICKS_ON_GPUS):
        if name == "pick with top_p":
            floats[1, picking.TOP_P] = 0.1
        if name == "pick":
            table[3, [picking.TOP_K, picking.WANTS_TOP]] = 2
        needs = picking.needs_of(table)
        assert needs == PICKS_ON_GPUS[name]
        assert " cond[" not in str(run.trace(needs, *arrays).jaxpr)
        assert_trees_close(run(needs, *arrays), run(None, *arrays), 0)


@pytest.mark.slow
def test_an_engine_with_those_programs_gives_plain_replies(monkeypatch):
    monkeypatch.setattr(programs, "target_platform", lambda: "gpu")
    model = model_with_a_nan()
    engine = k3jax.Engine(model, slots=2, cache_tokens=512, **SIZES)
    for options in ({}, {"top_p": 0.5}, {"top_k": 2}):
        asked = request(ids(5), 8, temperature=5.0, seed=1, **options)
        assert engine.generate([asked])[0].ids == plain_reply(model, asked)
