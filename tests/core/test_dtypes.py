import io

import numpy as np
import pytest

import minitensor as flow

ONLY_HELD = [flow.uint16, flow.uint32, flow.uint64, flow.float8_e4m3fn, flow.float8_e8m0fnu, flow.float4_e2m1fn_x2]


@pytest.mark.parametrize(
    ("kind", "dtype"), [(bool, flow.bool), (int, flow.int64), (float, flow.float64), (complex, flow.complex128)]
)
def test_pythons_types_stand_for_dtypes(kind, dtype):
    made = flow.zeros(1, dtype=kind), flow.tensor([1], dtype=kind), flow.ones(1).to(kind), flow.ones(1).type(kind)
    assert {x.dtype for x in made} == {dtype}


def test_a_scalar_tensor_has_the_default_dtype():
    assert [(x.dtype, x.shape, x.item()) for x in [flow.scalar_tensor(3)]] == [(flow.float32, (), 3)]
    assert flow.scalar_tensor(1j, dtype=flow.complex64).item() == 1j


def test_limits():
    assert (flow.finfo(flow.float8_e4m3fn).max, flow.finfo(flow.float8_e5m2).min) == (448, -57344)
    assert flow.finfo(flow.complex128).eps == np.finfo("float64").eps
    assert flow.iinfo(flow.uint32).max == 2**32 - 1


@pytest.mark.parametrize("dtype", ONLY_HELD, ids=str)
def test_other_dtypes_are_held_copied_and_saved(dtype):
    data = flow.arange(32, dtype=flow.uint8).view(2, 16)
    x = data.view(dtype)
    flow.save(flow.empty_like(x).copy_(x.T.clone().T), stream := io.BytesIO())
    stream.seek(0)
    loaded = flow.load(stream)
    assert loaded.dtype is dtype
    assert flow.equal(loaded.view(flow.uint8), data)


@pytest.mark.parametrize("dtype", ONLY_HELD, ids=str)
def test_other_dtypes_refuse_to_compute(dtype):
    x = flow.empty(2, dtype=dtype)
    for compute in (lambda: x + x, x.abs, x.sum, lambda: flow.ones(2).to(dtype), lambda: flow.ones(2, dtype=dtype)):
        with pytest.raises(NotImplementedError, match=dtype.name):
            compute()


@pytest.mark.parametrize("kind", ["uint16", "uint32"])
def test_unsigned_tokens_can_be_cast(kind):
    most = np.iinfo(kind).max
    tokens = np.array([[0, 7], [most // 2 + 1, most]], kind)
    x = flow.from_numpy(tokens).T
    assert x.long().tolist() == x.double().tolist() == tokens.T.tolist()
    assert (x.int().dtype, x.int().tolist()) == (flow.int32, tokens.T.astype("int32").tolist())


@pytest.mark.parametrize("dtype", [flow.uint64, flow.float8_e4m3fn], ids=str)
def test_the_rest_cannot_be_cast(dtype):
    with pytest.raises(NotImplementedError, match=dtype.name):
        flow.empty(2, dtype=dtype).float()


def test_unsigned_values_pass_through_numpy_but_tiny_floats_do_not():
    assert flow.tensor(np.array([2**64 - 1], "uint64")).tolist() == [2**64 - 1]
    for call in (flow.empty(1, dtype=flow.float8_e5m2).tolist, lambda: flow.tensor([1.0], dtype=flow.float8_e5m2)):
        with pytest.raises(NotImplementedError, match="float8_e5m2"):
            call()


def test_factories_take_only_the_strided_layout():
    assert flow.ones(1, layout=flow.strided).layout is flow.strided
    with pytest.raises(NotImplementedError, match=r"ones: .*sparse_coo"):
        flow.ones(1, layout=flow.sparse_coo)
