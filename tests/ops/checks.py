"""What the checks of the op table share: layouts of inputs, tolerances, and gradients."""

import zlib

import numpy as np
import pytest

import minitensor as flow
from minitensor.core.apply import apply
from minitensor.ops.nn.pooling import MAX_POOL2D
from tests.ops.table import ROWS
from tests.ops.table.row import ALL, OURS, listed, tensor
from tests.support import assert_close, assert_same, to_array

QUICK_DTYPES = ("float32", "float64", "int64")
DTYPES = [pytest.param(dtype, marks=() if dtype in QUICK_DTYPES else pytest.mark.slow) for dtype in ALL]
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


def contiguous(array, make=tensor):
    return make(array)


def transposed(array, make=tensor):
    """The same values, with the dimensions in reverse order in memory."""
    return make(array.T.copy()).permute(tuple(reversed(range(array.ndim))))


def gapped(array, make=tensor):
    """The same values, away from the start of their storage and with other values between them."""
    inner = (*[slice(1, None, 2)] * array.ndim, 1)
    whole = np.full([2 * size + 1 for size in array.shape] + [2], 77).astype(array.dtype)
    whole[inner] = array
    return make(whole)[inner]


def expanded(array, make=tensor):
    """The first value of each line, repeated by a stride of 0."""
    return make(array[..., :1].copy() if array.ndim else array).expand(array.shape)


LAYOUTS = [transposed, gapped, expanded]


def rows(condition=lambda row: True, among=ROWS, quick=1):
    """A test for each row that meets the condition. Of a check that compiles much, only one in `quick` is not slow."""
    chosen = [row for row in among if condition(row)]
    marks = [[pytest.mark.slow] * bool(zlib.crc32(row.name.encode()) % quick) for row in chosen]
    return pytest.mark.parametrize(
        "row", [pytest.param(row, marks=mark) for row, mark in zip(chosen, marks, strict=True)], ids=str
    )


def tagged(x):
    """The same images, privately lying channels-last."""
    result = apply(MAX_POOL2D, (x if x.is_floating_point() else x.float(),), (tuple(x.shape[2:]), None))[0].to(x.dtype)
    assert result._storage.vm.tag is not None
    return result


def can_be_tagged(x):
    return x.ndim == 4 and x.shape[0] > 0 and x.shape[1] > 1 and x.shape[2] * x.shape[3] > 1


def assert_matches(actual, expected):
    """Floats to their dtype's precision, and all others exactly."""
    if tolerance := TOLERANCE.get(actual.dtype.name):
        assert_close(actual, expected, tolerance, tolerance)
    else:
        assert_same(actual, expected)


def assert_same_bits(actual, expected):
    for ours, theirs in zip(map(to_array, actual), map(to_array, expected), strict=True):
        assert_same(ours, theirs)
        assert ours.tobytes() == theirs.tobytes()


def inputs_of(row, dtype=None, layout=contiguous, **sizes):
    return [layout(array) for array in row.arrays(dtype or row.usual_dtype, **sizes)]


def check_values(row, tensors, dtype):
    """The results are right, and the inputs are as they were."""
    before, versions = [to_array(x.cpu()) for x in tensors], [x._version for x in tensors]
    results = row.run(tensors)
    assert [y.dtype.name for y in results] == listed(row.result(dtype))
    for y, expected in zip(results, row.expected(before, dtype), strict=True):
        assert y.device == tensors[0].device
        assert_matches(y.cpu(), expected)
    assert_same_bits([x.cpu() for x in tensors], before)
    assert [x._version for x in tensors] == versions
    if row.view:
        assert all(y.untyped_storage() is tensors[0].untyped_storage() for y in results)
    return results


def noise_like(tensors, seed=1, make=tensor):
    rng = np.random.default_rng(seed)
    return [make(np.array(rng.standard_normal(tuple(x.shape)))).to(x.dtype) for x in tensors]


def with_gradients(row, tensors):
    for place in row.variables:
        tensors[place].requires_grad_()
    return tensors


def gradients(outputs, inputs, seeds, library=OURS, create_graph=False):
    """Zeros for an input that no output depends on."""
    pairs = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if y.requires_grad]
    if not pairs:
        return [library.zeros_like(x) for x in inputs]
    ys, gs = zip(*pairs, strict=True)
    return list(library.autograd.grad(ys, inputs, gs, create_graph=create_graph, materialize_grads=True))


def results_and_gradients(row, tensors, results=None, prepare_seed=lambda seed: seed):
    results = results or row.run(tensors)
    seeds = [prepare_seed(seed) for seed in noise_like(results)]
    return results + gradients(results, [tensors[place] for place in row.variables], seeds)


def assert_gradient(function, points, step=1e-6):
    """For each input, the gradient of a random mix of the outputs predicts their slope in a random direction."""

    def leaves(moved=None, by=0):
        return [(x + by if place == moved else x).detach().requires_grad_() for place, x in enumerate(points)]

    inputs = leaves()
    outputs = function(inputs)
    seeds = noise_like(outputs, seed=2)

    def mix(tensors, weights):
        return sum((to_array(x) * to_array(weight)).sum() for x, weight in zip(tensors, weights, strict=True))

    found = gradients(outputs, inputs, seeds)
    for place, (gradient, direction) in enumerate(zip(found, noise_like(points, seed=3), strict=True)):
        assert (gradient.shape, gradient.dtype) == (direction.shape, flow.float64)
        ahead, behind = (mix(function(leaves(place, direction * by)), seeds) for by in (step, -step))
        slope = (ahead - behind) / (2 * step)
        assert mix([gradient], [direction]) == pytest.approx(slope, rel=1e-6, abs=1e-6), f"input {place}"
