"""A storage may privately lie channels-last, and nothing that a user can see may depend on it."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minitensor as flow
from minitensor.ops.nn.pooling import max_pool2d
from tests.support import assert_same

VALUES = np.arange(120, dtype="float32").reshape(2, 3, 4, 5)


def is_tagged(x):
    return x.untyped_storage().vm.tag is not None


def tagged(values=VALUES):
    x = max_pool2d(flow.tensor(values), 1)
    assert is_tagged(x)
    return x


def test_a_tagged_tensor_reports_standard_strides():
    x = tagged()
    assert (x.stride(), x.is_contiguous(), x.contiguous() is x) == ((60, 20, 5, 1), True, True)


READS = {
    "tolist": flow.Tensor.tolist,
    "print": repr,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).numpy().tolist(),
    "deepcopy": lambda x: copy.deepcopy(x).numpy().tolist(),
    "detach": lambda x: x.detach().tolist(),
    "pointwise": lambda x: (x * flow.tensor(VALUES)).tolist(),
    "sum": lambda x: x.sum((0, 2)).tolist(),
    "softmax": lambda x: x.softmax(1).tolist(),
    "cat": lambda x: flow.cat([x, x], 1).tolist(),
    "source": lambda x: flow.zeros(VALUES.shape).copy_(x).tolist(),
}


@pytest.mark.parametrize("name", READS)
def test_reading_gives_the_same_and_reorders_nothing(name):
    x = tagged()
    assert READS[name](x) == READS[name](flow.tensor(VALUES))
    assert is_tagged(x)


SETTLERS = {
    "view": lambda x: x.view(2, -1),
    "index": lambda x: x[1, :, 2],
    "permute": lambda x: x.permute(0, 2, 3, 1),
    "numpy": flow.Tensor.numpy,
    "dlpack": np.from_dlpack,
}


@pytest.mark.parametrize("name", SETTLERS)
def test_the_first_view_or_export_makes_it_row_major_for_good(name, without_gc):
    x, plain, calls = tagged(), flow.tensor(VALUES), []
    alias, before = x.detach(), flow.cpu.memory_allocated()
    x._register_storage_delete_hook(lambda: calls.append("deleted"))
    shared = SETTLERS[name](x)
    assert (is_tagged(alias), x._version, calls, flow.cpu.memory_allocated()) == (False, 0, [], before)
    alias += tagged()
    assert_same(shared, SETTLERS[name](plain * 2))
    del x, alias, shared
    assert calls == ["deleted"]


def test_writes_to_a_tagged_tensor_follow_logical_indices():
    x, plain = tagged(), flow.tensor(VALUES)
    for target in (x, plain):
        target.mul_(flow.arange(5.0)).add_(target)
    assert is_tagged(x)
    assert_same(x, plain)
    assert_same(*(target.normal_(generator=flow.Generator()) for target in (x, plain)))


def test_settling_a_saved_tensor_does_not_disturb_backward():
    x, weight = tagged(), flow.ones(VALUES.shape, requires_grad=True)
    loss = (x * weight).sum()
    x.view(-1)
    loss.backward()
    assert_same(weight.grad, VALUES)


def test_threads_that_reorder_at_once_get_the_same_memory():
    values, barrier = np.random.default_rng(0).random((4, 16, 32, 32), "float32"), threading.Barrier(2)

    def export(x):
        barrier.wait(60)
        return x.numpy()

    with ThreadPoolExecutor(2) as pool:
        for _ in range(20):
            x = tagged(values)
            first, second = pool.map(export, [x, x])
            assert first.ctypes.data == second.ctypes.data == x.data_ptr()
            assert_same(first, values)


@pytest.mark.parametrize("create_graph", [False, True])
def test_grad_is_never_tagged(create_graph):
    x = flow.tensor(VALUES, requires_grad=True)
    for count in (1, 2):
        y = max_pool2d(x, 1)
        y.retain_grad()
        y.backward(tagged(), create_graph=create_graph)
        assert not is_tagged(x.grad)
        assert not is_tagged(y.grad)
        assert_same(x.grad, VALUES * count)


@pytest.mark.parametrize("name", ["grad", "data"])
def test_what_is_assigned_to_grad_or_data_is_row_major(name):
    x = flow.zeros(VALUES.shape)
    setattr(x, name, tagged())
    assert not is_tagged(getattr(x, name))
    assert_same(getattr(x, name), VALUES)
