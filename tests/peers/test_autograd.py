"""Gradients, printed text, strides and shared memory against PyTorch's."""

import re

import numpy as np
import pytest
from hypothesis import given

import minitensor as flow
from minitensor.ops.nn.pooling import max_pool2d
from minitensor.utils.dlpack import to_dlpack
from tests.autograd.programs import first_and_second_gradients, programs, run_on_tensors
from tests.support import assert_close, assert_same

torch = pytest.importorskip("torch")


@given(programs)
def test_random_programs_have_pytorchs_values_and_gradients(program):
    their_leaves, their_values, their_loss = run_on_tensors(program, torch, torch.max_pool2d, guarded=True)
    expected = first_and_second_gradients(torch, their_leaves, their_loss)
    for guarded in (True, False):
        leaves, values, loss = run_on_tensors(program, flow, max_pool2d, guarded)
        for ours, theirs in zip(values, their_values, strict=True):
            assert_close(ours, theirs.detach().numpy(), rtol=1e-10, atol=1e-12)
            assert ours.requires_grad == theirs.requires_grad
        try:
            gradients = first_and_second_gradients(flow, leaves, loss)
        except RuntimeError as error:
            if guarded or "modified by an inplace operation" not in str(error):
                raise
            return
        for ours, theirs in zip(gradients, expected, strict=True):
            assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


PRINTED = [
    *(normal(*shape) for shape in [(), (5,), (30,), (3, 4), (2, 20), (2, 2, 3), (2, 1, 2, 2), (2000,), (50, 50)]),
    *(normal(*shape) for shape in [(10, 10, 11), (2, 600), (600, 2), (0,), (0, 3)]),
    *(np.arange(size) for size in (0, 5, 100, 1000, 1001)),
    *(np.arange(size, dtype="float32") for size in (5, 100, 1001, 5000)),
    *(np.array(values, "float32") for values in [[1, np.nan], [0.5, -np.inf, 0], [0, 0], [np.nan], [-0.0, 1]]),
    *(np.array(values, "float32") for values in [[1e-5, 1], [1e9], [1, 2000], [0, 1e-7], [100.5, -2.25], [10, 0]]),
    np.array([[True, False], [True, True]]),
    np.array([-128, 5], "int8"),
    np.zeros(0, "bool"),
    np.array([0.1, 2.0]),
    normal(2, 8).astype("float64"),
]


@pytest.mark.parametrize("array", PRINTED, ids=lambda array: f"{array.dtype}{list(array.shape)}")
def test_tensors_print_as_pytorchs_do(array):
    assert repr(flow.tensor(array)).replace("minitensor.", "torch.") == repr(torch.tensor(array))


@pytest.mark.parametrize("size", range(1, 20))
def test_notes_move_to_a_new_line_where_pytorchs_do(size):
    ours, theirs = (library.tensor(normal(size), requires_grad=True) for library in (flow, torch))
    assert repr(ours) == repr(theirs)


def test_results_print_their_node():
    ours, theirs = (library.ones(2, requires_grad=True) * 2 for library in (flow, torch))
    assert repr(ours) == re.sub(r"Backward\d", "Backward", repr(theirs))


@pytest.mark.parametrize("index", [1, np.s_[:, 1:], np.s_[..., ::2], np.s_[None, 1, :, None], np.s_[-1, -2:, 3]])
def test_views_of_a_tagged_tensor_have_pytorchs_layout(index):
    array = normal(2, 3, 4, 5)
    ours, theirs = max_pool2d(flow.tensor(array), 1)[index], torch.max_pool2d(torch.tensor(array), 1)[index]
    assert (ours.stride(), ours.storage_offset()) == (theirs.stride(), theirs.storage_offset())
    assert_same(ours, theirs.numpy())


@pytest.mark.parametrize("export", [lambda x: x, torch.utils.dlpack.to_dlpack], ids=["protocol", "capsule"])
def test_dlpack_from_pytorch_shares_memory(export):
    theirs = torch.arange(12.0).view(3, 4).T[1:]
    ours = flow.from_dlpack(export(theirs))
    ours[0, 0], theirs[1, 1] = -1, -2
    expected = theirs.numpy().copy()
    assert (expected[0, 0], ours.data_ptr(), ours.stride()) == (-1, theirs.data_ptr(), theirs.stride())
    del theirs
    assert_same(ours, expected)


@pytest.mark.parametrize("export", [lambda x: x, to_dlpack], ids=["protocol", "capsule"])
def test_dlpack_to_pytorch_shares_memory_and_keeps_it_alive(export, without_gc):
    start = flow.cpu.memory_allocated()
    ours = flow.arange(12.0).view(3, 4).T[1:]
    theirs = torch.from_dlpack(export(ours))
    ours[0, 0], theirs[1, 1] = -1, -2
    assert ours.tolist() == theirs.tolist() == [[-1, 5, 9], [2, -2, 10], [3, 7, 11]]
    del ours
    assert flow.cpu.memory_allocated() > start
    del theirs
    assert flow.cpu.memory_allocated() == start


def test_every_function_that_is_a_method_in_pytorch_is_one_here():
    functions = [name for name in flow.__all__ if callable(getattr(flow, name))]
    assert [name for name in functions if hasattr(torch.Tensor, name) and not hasattr(flow.Tensor, name)] == []
