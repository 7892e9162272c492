"""Each token here is its own position, so the rows show just which were held out."""

import numpy as np
import pytest
import tensorstore as ts

from k3jax.data.holdout import MOST_HELD_OUT, choose_conversations, split_tokens
from k3jax.data.store import TRAINED, TokenStore
from k3jax.errors import UserError
from k3jax.model.config import ModelConfig
from k3jax.text.tokenizer import byte_tokenizer
from k3jax.training.config import DataConfig
from k3jax.training.rows import cut_store

BYTES, FIRST = byte_tokenizer(), 1000


def split(ids, ends=None, **data):
    store = TokenStore(ts.array(ids), None if ends is None else ts.array(ends), BYTES, {})
    config = DataConfig(**data)
    return cut_store(store, config, config.holdout, ModelConfig())


def positions(rows):
    seen = set()
    for row in map(rows.__getitem__, range(len(rows))):
        for name in ("tokens", "targets"):
            seen.update(row[name][row[name] >= FIRST] - FIRST)
    return seen


@pytest.mark.parametrize(("count", "share"), [(6, 0.02), (301, 0.9), (5000, 0.02), (20_011, 0.1)])
def test_one_document_is_split_with_no_leak_no_loss_and_no_false_neighbours(count, share):
    held_out_by_length = []
    for length in (17, 4096):
        sides = split(FIRST + np.arange(count), holdout=share, sequence_length=length)
        trained, held_out = map(positions, sides)
        assert not trained & held_out and trained | held_out == set(range(count))
        assert len(held_out) == max(round(count * share), 2)
        held_out_by_length.append(held_out)
        for row in (rows[i] for rows in sides for i in range(len(rows))):
            real = row["segment_ids"] > 0
            follows = (row["targets"] == row["tokens"] + 1)[real]
            np.testing.assert_array_equal(row["weights"][real], follows)
            np.testing.assert_array_equal(np.diff(row["segment_ids"][real]), ~follows[:-1])
    assert held_out_by_length[0] == held_out_by_length[1]


def test_every_part_of_the_data_gives_its_share_and_short_documents_stay_whole():
    ids = FIRST + np.arange(200_000)
    ends = np.cumsum(np.random.default_rng(0).integers(5, 60, 9000))
    ends = ends[ends < len(ids)]
    ids[ends] = BYTES.eos_id
    trained, held_out = map(positions, split(ids, sequence_length=512))
    assert not trained & held_out
    held = np.isin(np.arange(len(ids)), list(held_out))
    np.testing.assert_allclose(held.reshape(4, -1).mean(axis=1), 0.02, atol=0.005)
    assert held[-4000:].mean() < 0.05
    assert all(len(set(document[1:])) == 1 for document in np.split(held, ends))


def test_a_trillion_tokens_are_split_by_reading_a_few_million():
    def zeros(domain, array, _):
        array[...] = 0
        read.append(domain.size)

    read, layout = [], ts.ChunkLayout(read_chunk_shape=[2**13])
    stream = ts.virtual_chunked(zeros, dtype=ts.uint16, shape=[10**12], chunk_layout=layout)
    trained, held_out = split_tokens(stream, 0.02, BYTES.eos_id)
    assert np.diff(held_out).sum() == MOST_HELD_OUT == 10**12 - np.diff(trained).sum()
    assert held_out[0, 0] < 10**9 and held_out[-1, 0] > 10**12 - 10**9
    assert sum(read) <= 8 * MOST_HELD_OUT


def test_too_few_tokens_are_refused():
    with pytest.raises(UserError, match="only 5 tokens"):
        split(np.arange(5))


def test_conversations_are_held_out_whole_from_every_part_and_of_every_kind():
    ids = (FIRST + np.arange(4000, dtype=np.uint32)) | TRAINED
    sides = split(ids, np.arange(4, 4001, 4), sequence_length=300)
    trained, held_out = ({x // 4 for x in positions(rows)} for rows in sides)
    assert not trained & held_out and len(trained) == 980
    assert sorted(number // 50 for number in held_out) == list(range(20))
    assert {number % 2 for number in held_out} == {0, 1}
    assert len(choose_conversations(10**7, 1024 * 10**7, 0.02)) == MOST_HELD_OUT // 1024
    assert split(ids[:40], np.arange(4, 41, 4))[1] is None
