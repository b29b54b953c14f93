import weakref

import numpy as np
import pytest

import minitensor as flow
from minitensor.core.sharing import to_dlpack
from tests.support import assert_same

imports = pytest.mark.parametrize(
    "share",
    [flow.from_numpy, flow.from_dlpack, lambda array: flow.from_dlpack(array.__dlpack__(max_version=(1, 0)))],
    ids=["from_numpy", "dlpack", "capsule"],
)
exports = pytest.mark.parametrize("share", [flow.Tensor.numpy, np.asarray, np.from_dlpack])
layouts = pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.T, lambda x: x[1:, ::3], lambda x: x[1, 2, ...], lambda x: x[:, None, 1]],
    ids=["whole", "transposed", "gaps", "0-dim", "new axis"],
)


@imports
@layouts
def test_an_imported_array_is_shared_both_ways(share, view):
    array = view(np.arange(24.0).reshape(4, 6))
    expected, x = (array + 1) * 2, share(array)
    x += 1
    array *= 2
    assert_same(x, expected)
    assert_same(array, expected)


@exports
@layouts
def test_an_exported_tensor_is_shared_both_ways(share, view):
    x = view(flow.arange(24.0).view(4, 6))
    expected, array = (x + 1) * 2, share(x)
    x += 1
    array *= 2
    assert_same(x, expected)
    assert_same(array, expected)


@pytest.mark.parametrize("name", ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("shape", [(3,), (0, 2)])
def test_every_dtype_goes_there_and_back(name, shape):
    array = np.ones(shape, name)
    for back in (flow.from_numpy(array).numpy(), np.from_dlpack(flow.from_dlpack(array))):
        assert back.dtype == array.dtype
        assert_same(back, array)


@imports
def test_a_tensor_keeps_its_array_alive_and_no_longer(share, without_gc):
    array, start = np.arange(4.0), flow.cpu.memory_allocated()
    alive, view = weakref.ref(array), share(array)[1:]
    del array
    assert alive() is not None
    assert (view.tolist(), flow.cpu.memory_allocated()) == ([1, 2, 3], start)
    del view
    assert alive() is None


@exports
def test_an_array_keeps_its_tensors_memory_alive_and_no_longer(share, without_gc):
    start = flow.cpu.memory_allocated()
    array = share(flow.arange(4.0))[1:]
    flow.zeros(4)  # it would take over the memory, were that free
    assert array.tolist() == [1, 2, 3]
    del array
    assert flow.cpu.memory_allocated() == start


def test_capsules_old_and_new_are_writable_and_an_unused_one_frees_its_memory(without_gc):
    start, x = flow.cpu.memory_allocated(), flow.zeros(2)
    flow.from_dlpack(x.__dlpack__()).add_(1)
    flow.from_dlpack(to_dlpack(x)).add_(1)
    assert x.tolist() == [2, 2]
    to_dlpack(x)
    del x
    assert flow.cpu.memory_allocated() == start


@imports
def test_a_read_only_array_stays_read_only(share):
    array = np.arange(3.0)
    array.flags.writeable = False
    x = share(array)
    for write in (lambda: x.add_(1), lambda: x[1:].zero_(), lambda: x.__setitem__(0, 5), x.uniform_):
        with pytest.raises(RuntimeError, match="read-only"):
            write()
    assert not x.numpy().flags.writeable
    assert not np.from_dlpack(x).flags.writeable
    assert (x + 1).tolist() == [1, 2, 3]


def test_repeated_and_overlapping_elements_can_be_read_but_not_written():
    for strides in [(0, 8), (8, 8)]:
        array = np.lib.stride_tricks.as_strided(np.arange(5.0), (3, 3), strides)
        assert_same(flow.from_numpy(array) * 2, array * 2)
        with pytest.raises(RuntimeError, match="share memory"):
            flow.from_numpy(array).add_(1)


@pytest.mark.parametrize(
    "array",
    [np.arange(3.0)[::-1], np.ones(3, ">f4"), np.ones(3, "f4,u1")["f0"], np.zeros(13, "uint8")[1:].view("float32")],
    ids=["reversed", "big-endian", "odd stride", "unaligned"],
)
def test_an_array_that_cannot_be_shared_is_refused_and_can_be_copied(array):
    with pytest.raises(ValueError, match="from_numpy: cannot share"):
        flow.from_numpy(array)
    assert_same(flow.tensor(array), array)


def test_the_stride_of_a_single_element_does_not_matter():
    assert flow.from_numpy(np.arange(3.0)[None][::-1]).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("share", [flow.from_numpy, flow.from_dlpack])
def test_other_types_are_refused_by_name(share):
    with pytest.raises(TypeError, match=r"from_numpy: .*datetime64"):
        flow.from_numpy(np.zeros(2, "datetime64[s]"))
    with pytest.raises(TypeError, match=f"{share.__name__}: .*list"):
        share([1])


def test_a_tensor_that_requires_grad_gives_an_array_but_no_capsule():
    x = flow.ones(2, requires_grad=True)
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(x)
    assert x.numpy().tolist() == np.asarray(x * 1).tolist() == x.tolist() == [1, 1]


def test_numpy_copies_when_asked_to():
    x = flow.ones(2)
    assert not np.shares_memory(np.array(x), x.numpy())
    assert np.asarray(x, "int8").dtype == np.int8
