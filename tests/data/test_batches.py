import itertools

import numpy as np
import tensorstore as ts

from k3jax.data.batches import Windows, evaluation_batches, training_batches
from k3jax.data.mixture import Mixture


def shuffled(rows, seed=0):
    return Mixture({"only": rows}).shuffled(seed)


def windows(ids, length, eos=-1):
    return Windows(ts.array(np.array(ids)), length, eos)


def test_rows_shift_by_one_split_at_eos_and_pad_the_end():
    rows = windows([1, 2, 9, 3, 4, 9, 5, 9], 5, eos=9)
    assert [{name: x.tolist() for name, x in rows[i].items()} for i in range(len(rows))] == [
        {
            "tokens": [1, 2, 9, 3, 4],
            "targets": [2, 9, 3, 4, 9],
            "segment_ids": [1, 1, 2, 2, 2],
            "weights": [1] * 5,
        },
        {
            "tokens": [9, 5, 0, 0, 0],
            "targets": [5, 9, 0, 0, 0],
            "segment_ids": [2, 2, 0, 0, 0],
            "weights": [1, 1, 0, 0, 0],
        },
    ]


def row_starts(seed, first_step, steps):
    batches = training_batches(shuffled(windows(range(4 * 30 + 1), 4), seed), 4, first_step)
    return [start for batch in itertools.islice(batches, steps) for start in batch["tokens"][:, 0]]


def test_every_pass_sees_every_row_once_in_a_new_order():
    starts = row_starts(0, 0, 15)
    assert sorted(starts[:30]) == sorted(starts[30:]) == list(range(0, 120, 4))
    assert starts[:30] != starts[30:]
    assert starts != row_starts(1, 0, 15)


def test_the_step_alone_restores_the_position():
    assert row_starts(0, 6, 9) == row_starts(0, 0, 15)[24:]


def test_evaluation_counts_every_token_once_or_spreads_its_rows():
    def targets(most_rows):
        batches = list(evaluation_batches(windows(range(40), 4), 3, most_rows))
        assert all(batch["tokens"].shape == (3, 4) for batch in batches)
        return [t for batch in batches for t in batch["targets"][batch["weights"] > 0]]

    assert targets(100) == list(range(1, 40))
    assert targets(2) == [1, 2, 3, 4, 21, 22, 23, 24]


def test_a_process_reads_its_own_rows_and_no_others():
    class Watched(Windows):
        def __getitem__(self, index):
            read.add(index)
            return super().__getitem__(index)

    read, stream = set(), ts.array(np.arange(4 * 10_000 + 1))
    mine = list(
        itertools.islice(training_batches(shuffled(Watched(stream, 4, -1)), 8, 3, [1, 6]), 2)
    )
    everyones = list(itertools.islice(training_batches(shuffled(Windows(stream, 4, -1)), 8, 3), 40))
    for own, whole in zip(mine, everyones, strict=False):
        np.testing.assert_array_equal(own["tokens"], whole["tokens"][[1, 6]])
    assert read <= {start // 4 for whole in everyones for start in whole["tokens"][[1, 6], 0]}
