import array
import os

import numpy as np
import pytest

import minitensor as flow


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "floats").write_bytes(np.arange(8, dtype=np.float32).tobytes())
    return path


def test_a_storage_is_a_sequence_of_bytes():
    storage = flow.UntypedStorage([1, 2, 3])
    assert (len(storage), storage.size(), storage[-1], storage[1:].tolist(), list(storage)) == (
        3,
        3,
        3,
        [2, 3],
        [1, 2, 3],
    )
    assert flow.UntypedStorage(5, device="meta").nbytes() == 5
    assert isinstance(flow.ones(1).untyped_storage(), flow.UntypedStorage)
    with pytest.raises(IndexError, match="3 bytes"):
        storage[3]
    with pytest.raises(RuntimeError, match="step of 1"):
        storage[::2]


def test_a_slice_shares_memory_and_a_clone_does_not():
    x = flow.zeros(4)
    clone = x.untyped_storage().clone()
    flow.asarray(x.untyped_storage()[4:12]).fill_(1)
    assert (x.tolist(), flow.asarray(clone).tolist()) == ([0, 1, 1, 0], [0] * 4)


def test_slices_of_a_file_outlive_it_and_never_write_it(path):
    before, storage = path.read_bytes(), flow.UntypedStorage.from_file(path, shared=False, nbytes=32).untyped()
    x = flow.asarray(storage[8:24], dtype=flow.uint8).view(dtype=flow.float32).reshape(2, 2).add_(1)
    assert path.read_bytes() == before
    os.remove(path)
    assert (x.tolist(), flow.asarray(storage).tolist()) == ([[3, 4], [5, 6]], list(range(8)))


def test_a_shared_file_is_lengthened_and_written(path):
    with pytest.raises(RuntimeError, match="has 32 bytes, and 36"):
        flow.UntypedStorage.from_file(path, nbytes=36)
    flow.asarray(flow.UntypedStorage.from_file(path, shared=True, nbytes=36)).add_(1)
    assert np.fromfile(path, np.float32).tolist() == [*range(1, 9), 1]


def test_frombuffer_shares_memory():
    buffer = array.array("i", [1, 2, 3, 4])
    flow.frombuffer(buffer, dtype=flow.int32, count=2, offset=4).zero_()
    assert buffer.tolist() == [1, 0, 0, 4]
    assert flow.frombuffer(b"\x80\x3f", dtype=flow.bfloat16).item() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 3}, "3 int32 elements"),
        ({"count": 0}, "0 int32"),
        ({"offset": 8}, "offset 8"),
        ({"offset": 1, "count": 1}, "not aligned"),
        ({"dtype": flow.int16, "offset": -2}, "offset -2"),
    ],
)
def test_frombuffer_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        flow.frombuffer(bytearray(8), **{"dtype": flow.int32, **options})


def test_asarray_copies_only_if_it_must():
    source = np.zeros(2, np.float32)
    shared, copied, cast = flow.asarray(source), flow.asarray(source, copy=True), flow.asarray(source, dtype=flow.int64)
    source += 1
    assert (shared.tolist(), copied.tolist(), cast.tolist()) == ([1, 1], [0, 0], [0, 0])
    assert flow.asarray(shared) is shared
    assert flow.asarray(np.float64(2)).dtype is flow.float64
    assert flow.asarray([1.0], requires_grad=True).requires_grad
    for obj, options in ([1], {}), (source, {"dtype": flow.int64}), (source[::-1], {}):
        with pytest.raises(ValueError, match="without a copy"):
            flow.asarray(obj, copy=False, **options)


def test_set_points_a_tensor_at_other_memory():
    x, y = flow.arange(6.0), flow.empty(0)
    assert y.set_(x.untyped_storage(), 1, (2, 2), (1, 2)).tolist() == [[1, 3], [2, 4]]
    assert y.set_(x[2:]).data_ptr() == x[2:].data_ptr()
    assert (y.set_(x.untyped_storage()).shape, y.set_().shape) == ((6,), (0,))
    with pytest.raises(RuntimeError, match="does not fit"):
        y.set_(x.untyped_storage(), 3, (4,))
    for target, source in (flow.ones(1, requires_grad=True), x), (y, flow.ones(1, requires_grad=True)):
        with pytest.raises(RuntimeError, match="no_grad"):
            target.set_(source)


def test_every_tensor_is_strided():
    x = flow.ones(1, 2, 3, 4, 5)
    assert (x.layout, x.is_sparse, x.is_nested) == (flow.strided, False, False)
    assert not x.is_contiguous(flow.channels_last_3d)
    assert x.permute(0, 4, 1, 2, 3).is_contiguous(flow.channels_last_3d)
