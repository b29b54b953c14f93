"""The dtypes that come out of autocast on the CPU, and the half-precision dtypes themselves, against PyTorch."""

import itertools

import pytest

import minitensor as flow
from minitensor.amp import autocast
from minitensor.base import dtypes
from tests.ops.table import ROWS
from tests.ops.table.row import HALVES, OURS, Library, tensor

torch = pytest.importorskip("torch")

THEIRS = Library(torch.nn.functional, torch)
KEEP_THEIR_DTYPE = {
    "affine_grid",  # in half precision, its places could not tell neighbouring pixels apart
    *("pad-reflect", "pad-replicate"),  # which only move values
}


def result_dtypes(row, library, make, dtype, block):
    arrays = zip(row.inputs, row.arrays("float32"), strict=True)
    tensors = [make(array) if x.dtype else make(array).to(dtype) for x, array in arrays]
    with block:
        return [str(y.dtype).partition(".")[2] for y in row.run(tensors, library)]


@pytest.mark.parametrize("row", [row for row in ROWS if row.peer and "float32" in row.dtypes], ids=str)
@pytest.mark.parametrize(
    ("name", "enabled"), [("float32", True), ("bfloat16", True), pytest.param("float16", False, marks=pytest.mark.slow)]
)
def test_result_dtypes(row, name, enabled):
    ours = result_dtypes(row, OURS, tensor, dtypes.named(name), autocast("cpu", enabled=enabled))
    try:
        theirs = result_dtypes(row, THEIRS, torch.tensor, getattr(torch, name), torch.autocast("cpu", enabled=enabled))
    except NotImplementedError:
        pytest.skip(f"PyTorch has no kernel for {name}")
    assert ours == ([name] if str(row) in KEEP_THEIR_DTYPE else theirs)


def test_promotion():
    for pair in itertools.product(HALVES, dtypes.BY_NAME):
        theirs = torch.promote_types(*(getattr(torch, name) for name in pair))
        assert f"torch.{flow.promote_types(*map(dtypes.named, pair)).name}" == str(theirs)


@pytest.mark.parametrize("name", [*HALVES, "float32", "float64"])
def test_finfo(name):
    ours, theirs = dtypes.finfo(dtypes.named(name)), torch.finfo(getattr(torch, name))
    assert repr(ours) == repr(theirs)
    for field in ("bits", "eps", "max", "min", "tiny"):
        assert getattr(ours, field) == getattr(theirs, field)
