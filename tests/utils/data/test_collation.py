"""Batches that are copied in one pass are what stacking their samples gives."""

import numpy as np
import pytest

import minitensor as flow
from minitensor.utils.data import DataLoader, Subset, TensorDataset, default_collate
from minitensor.utils.data.addresses import addresses_of
from tests.support import budgeted

WHOLES = {
    "odd rows": lambda: flow.randn(9, 3),
    "numbers": lambda: flow.arange(9),
    "an offset and gaps": lambda: flow.randn(20, 5)[2::2, 1:4],
    "strided rows": lambda: flow.randn(3, 9).t(),
    "one row for all": lambda: flow.randn(3).expand(9, 3),
    "empty rows": lambda: flow.ones(9, 0),
    "channels-last": lambda: flow.nn.functional.avg_pool2d(flow.randn(9, 3, 4, 4), 2),
    "bools": lambda: flow.rand(9, 7) > 0.5,
    "large": lambda: flow.randn(9, 20_001),
}


@pytest.mark.parametrize("name", WHOLES)
@pytest.mark.parametrize("count", [1, 5])
def test_rows_of_tensors(name, count, threads):
    threads(count)
    whole, order = WHOLES[name](), [[8, 0, 3, 3, 5], [np.int64(2)], [-1, 4]]
    batches = [batch for (batch,) in DataLoader(TensorDataset(whole), batch_sampler=order)]
    for batch, indices in zip(batches, order, strict=True):
        samples = [whole[index] for index in indices]
        expected = flow.stack(samples)
        assert batch.is_contiguous()
        assert (batch.dtype, batch.tolist()) == (expected.dtype, expected.tolist())
        assert default_collate(samples).tolist() == expected.tolist()


def test_a_subset_of_a_subset():
    dataset = Subset(Subset(TensorDataset(flow.arange(10)), range(9, -1, -1)), flow.tensor([1, 2, 7]))
    assert [batch.tolist() for (batch,) in DataLoader(dataset, 2)] == [[8, 7], [2]]
    assert [batch.tolist() for (batch,) in DataLoader(Subset(dataset.dataset, [1, 2, 7]), 2)] == [[8, 7], [2]]


def test_a_row_that_is_not_there_is_an_error():
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        next(iter(DataLoader(TensorDataset(flow.ones(3, 2)), batch_sampler=[[0, 3]])))


def test_whoever_could_tell_still_sees_each_sample():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    class Negated(flow.Tensor):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert next(iter(DataLoader(TensorDataset(flow.arange(4).as_subclass(Negated)), 3)))[0].tolist() == [0, -1, -2]
    x = flow.arange(4.0, requires_grad=True)
    assert next(iter(DataLoader(Subset(Doubled(x), [1, 2]), 2))).tolist() == [2, 4]
    assert next(iter(DataLoader(TensorDataset(x), 3, collate_fn=len))) == 3
    next(iter(DataLoader(TensorDataset(x), 3)))[0].sum().backward()
    assert x.grad.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "arrays",
    [
        [np.arange(6, dtype="f4").reshape(2, 3).T, np.ones((3, 2), "f4")[::-1]],
        [np.ones(2, ">i4"), np.zeros(2, ">i4")],
        [np.ones(2, "u1"), np.full(2, 0.5, "f4")],
        [np.array(1.5), np.array(2.5)],
        [np.ones((0, 2), "i2")] * 2,
        [np.float32(1.5), np.float32(2)],
    ],
)
def test_arrays(arrays):
    batch, expected = default_collate(arrays).numpy(), np.stack(arrays)
    assert (batch.dtype.name, batch.shape, batch.tolist()) == (expected.dtype.name, expected.shape, expected.tolist())


@pytest.mark.usefixtures("no_budget")
def test_batches_are_made_under_a_budget():
    whole = flow.arange(12.0).view(4, 3)
    with budgeted(1 << 20, ["cpu"]):
        (picked,) = next(iter(DataLoader(TensorDataset(whole), batch_sampler=[[2, 0]])))
        assert picked.tolist() == default_collate([whole[2], whole[0]]).tolist() == [[6, 7, 8], [0, 1, 2]]
        assert default_collate([picked[1], whole[1]]).tolist() == [[0, 1, 2], [3, 4, 5]]
        assert next(iter(DataLoader(TensorDataset(picked), batch_sampler=[[1]])))[0].tolist() == [[0, 1, 2]]


def test_the_shortcut_finds_the_addresses_that_python_does():
    whole, later = flow.ones(3, 2, 2, 2), flow.ones(2, 2, 2, 2)
    first, behind, tagged = whole[:1], later[:1], flow.nn.functional.avg_pool2d(flow.ones(1, 2, 4, 4), 2)
    later.requires_grad_()
    for other in first, whole[2:], first.clone(), flow.nn.Parameter(first.clone(), requires_grad=False):
        assert np.frombuffer(addresses_of([first, other], first._spec), "int64")[1] == other.data_ptr()
    for other in 1, whole, behind, tagged, first.clone().requires_grad_():
        assert addresses_of([first, other], first._spec) is None
