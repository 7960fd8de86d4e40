"""The order of an epoch, and reading in it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starloom.storage.formats.base import Columns
from starloom.training.order import Order
from starloom.training.reader import Reader, prefetched
from tests.support.engine import open_source
from tests.support.samples import clicks, write_parts


def rows_of(order, *share):
    """Each row as its block and its place there."""
    found = []
    for run in order.runs(*share):
        stream = order.streams[run.stream]
        for row in (run.window.start + order.shuffled(run.stream, run.window)[run.start : run.stop]).tolist():
            place = stream.place_of(row)
            found.append((stream.blocks[place], row - stream.starts[place]))
    return found


@given(
    sizes=st.lists(st.integers(1, 60), min_size=1, max_size=12),
    streams=st.integers(1, 6),
    held=st.integers(1, 100),
    batch=st.integers(1, 50),
    workers=st.integers(1, 5),
)
def test_an_epoch_has_every_row_once_in_the_same_batches_for_any_workers(
    sizes, streams, held, batch, workers
):
    order, seen = Order(sizes, streams, held, seed=[0, 0]), []
    for start in range(0, order.rows, batch):
        stop = min(start + batch, order.rows)
        shares = [rows_of(order, start, stop, rank, workers) for rank in range(workers)]
        assert [row for share in shares for row in share] == rows_of(order, start, stop)
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        assert sum(map(len, shares)) == stop - start
        assert order.blocks_between(start, stop) == {block for share in shares for block, _ in share}
        seen += rows_of(order, start, stop)
    assert sorted(seen) == [(block, row) for block, size in enumerate(sizes) for row in range(size)]


def test_batches_mix_blocks_and_differ_between_epochs():
    first, second = (rows_of(Order([1000] * 20, 8, 4000, [0, epoch]), 0, 200) for epoch in (0, 1))
    assert len({block for block, _ in first}) == 8
    assert len(set(first) & set(second)) < 30


def test_a_worker_reads_only_its_own_streams():
    order = Order([1000] * 16, 8, 4000, [0, 0])
    assert {run.stream for start in range(0, 16000, 400) for run in order.runs(start, start + 400, 1, 2)} == {
        4,
        5,
        6,
        7,
    }


def test_the_order_never_changes_because_stored_positions_depend_on_it():
    assert rows_of(Order([5, 9, 4, 7], 2, 8, [3, 1]), 6, 12) == [
        (3, 2),
        (3, 3),
        (3, 4),
        (1, 1),
        (2, 2),
        (1, 4),
    ]


class RowNumbers:
    columns = Columns(["row"])

    def __init__(self):
        self.sizes = []

    @property
    def decoded(self):
        return sum(self.sizes)

    def __call__(self, batch):
        self.sizes.append(len(batch))
        return {"row": batch["row"].to_numpy()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = write_parts(tmp_path_factory.mktemp("clicks"), clicks(3000), [1700, 1, 1299], row_group_size=400)
    return open_source(folder, RowNumbers.columns)


@given(offset=st.integers(0, 29), rank=st.integers(0, 2), ahead=st.booleans())
def test_a_reader_gives_the_rows_of_the_order_from_any_offset(source, offset, rank, ahead):
    order, firsts = Order(source.sizes, 3, 500, [7, 0]), np.cumsum([0, *source.sizes])
    reader = Reader(source, order, RowNumbers(), ahead=ahead)
    for start in range(100 * offset, 3000, 100):
        share = start, start + 100, rank, 3
        assert reader.read(*share)["row"].tolist() == [
            firsts[block] + row for block, row in rows_of(order, *share)
        ]


@pytest.mark.parametrize(("ahead", "most"), [(False, 300), (True, 600)])
def test_a_reader_decodes_no_further_ahead_than_its_windows(source, ahead, most):
    decoder = RowNumbers()
    reader = Reader(source, Order(source.sizes, 3, 300, [0, 0]), decoder, ahead=ahead)
    for start in range(0, 3000, 50):
        reader.read(start, start + 50)
        assert decoder.decoded <= start + 50 + most
    assert decoder.decoded == 3000


def test_prefetching_gives_an_error_after_the_items_before_it():
    items = prefetched((1 // n for n in (1, 1, 0)), depth=5)
    assert [next(items), next(items)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(items)
