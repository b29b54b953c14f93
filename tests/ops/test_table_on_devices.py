"""The op table on CUDA, in half precision on both devices, and under the memory tools.

Values are held to the rows' references, and gradients to the CPU's in float64, which `test_table` holds to slopes.
"""

import numpy as np
import pytest

import minitensor as flow
from minitensor.base import dtypes
from minitensor.vm.remat import executor as remat_executor
from tests.ops.checks import (
    TOLERANCE,
    assert_same_bits,
    check_values,
    gapped,
    gradients,
    inputs_of,
    noise_like,
    results_and_gradients,
    rows,
    with_gradients,
)
from tests.ops.table import creation
from tests.ops.table import row as table_row
from tests.ops.table.row import HALVES, INTEGERS, listed, tensor
from tests.support import assert_close, assert_same, to_array

on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def exact(x):
    """The same values on the CPU, with floats as float64."""
    x = x.detach().to("cpu")
    return x.double() if x.is_floating_point() else x


def check_gradients(row, tensors, tolerance):
    """A gradient may be a sum whose terms cancel, so its error is measured against the largest element too."""
    references = with_gradients(row, [exact(x).clone() for x in tensors])
    results = row.run(with_gradients(row, tensors))
    seeds = [seed.to(y.device) for seed, y in zip(noise_like(results, make=flow.tensor), results, strict=True)]
    found = gradients(results, [tensors[place] for place in row.variables], seeds)
    wanted = gradients(row.run(references), [references[place] for place in row.variables], map(exact, seeds))
    for place, actual, expected in zip(row.variables, found, map(to_array, wanted), strict=True):
        assert (actual.dtype, actual.device) == (tensors[place].dtype, tensors[place].device)
        assert_close(exact(actual), expected, tolerance, tolerance * np.abs(expected).max(initial=0))


@on_cuda
@rows(quick=5)
def test_value_and_gradient(row, device):
    check_values(row, inputs_of(row), row.usual_dtype)
    if row.has_gradient:
        check_gradients(row, inputs_of(row), TOLERANCE["float32"])


@pytest.mark.slow
@on_cuda
@rows(lambda row: "float64" in row.dtypes)
def test_float64(row, device):
    check_values(row, inputs_of(row, "float64"), "float64")
    if row.has_gradient:
        check_gradients(row, inputs_of(row, "float64"), TOLERANCE["float64"])


@pytest.mark.slow
@on_cuda
@rows(lambda row: "int64" in row.dtypes)
@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
def test_integers_and_bools(row, dtype, device):
    if dtype in row.dtypes:
        check_values(row, inputs_of(row, dtype), dtype)
    else:
        with pytest.raises(RuntimeError, match=dtype):
            row.run(inputs_of(row, dtype))


@pytest.mark.slow
@on_cuda
@rows(lambda row: row.in_place)
def test_in_place(row, device):
    expected, (target, *others) = row.run(inputs_of(row)), inputs_of(row, layout=gapped)
    assert_same_bits([row.in_place(target, *others).cpu()], [y.cpu() for y in expected])


@pytest.mark.slow
@rows(lambda row: "float32" in row.dtypes)
@pytest.mark.parametrize("name", HALVES)
def test_half_precision(row, name, device):
    dtype, arrays = dtypes.named(name), row.arrays("float32")
    eps = dtypes.finfo(dtype).eps
    tensors = [tensor(a) if x.dtype else tensor(a).to(dtype) for x, a in zip(row.inputs, arrays, strict=True)]
    results = row.run(tensors)
    assert [y.dtype.name for y in results] == [name if t == "float32" else t for t in listed(row.result("float32"))]
    for y, expected in zip(results, row.expected([to_array(exact(x)) for x in tensors], "float32"), strict=True):
        if y.is_floating_point():
            assert_close(exact(y), expected, eps, eps)
        else:
            assert_same(y.cpu(), expected)
    if row.has_gradient:
        check_gradients(row, tensors, 2 * eps)


@on_cuda
@rows(lambda row: not row.peer, creation.ROWS)
@pytest.mark.parametrize("name", ["float32", *(pytest.param(t, marks=pytest.mark.slow) for t in ("float64", *HALVES))])
def test_random_ops_give_the_same_bits_on_both_devices(row, name, device):
    x = flow.tensor(row.arrays("float32")[0]).to(dtypes.named(name))
    assert_same_bits(*([exact(y) for y in row.run([x.to(place)])] for place in (device, "cpu")))


@on_cuda
def test_randperm_is_the_same_on_both_devices(device):
    assert_same(*(flow.manual_seed(3) and flow.randperm(50, device=place).cpu() for place in (device, "cpu")))


def test_numbers_scalars_and_indices_may_come_from_the_cpu(cuda):
    x, scale = flow.tensor([1.0, 2.0, 3.0], device=cuda), flow.tensor(2.0, requires_grad=True)
    x[:2] = [4, 5]
    results = [1 - x[0], scale * x[0], x[[2, -3]], x[flow.tensor([1])]]
    assert {y.device for y in results} == {cuda}
    assert [y.tolist() for y in results] == [-3, 8, [3, 4], [5]]
    results[1].backward()
    assert_same(scale.grad, 4)


@rows()
def test_under_remat_each_result_is_made_again_with_the_same_bits(row, monkeypatch):
    def run(device, between=lambda y: None):
        monkeypatch.setattr(table_row, "DEVICE", device)
        tensors = with_gradients(row, inputs_of(row))
        results = row.run(tensors)
        if row.in_place:
            results.append(row.in_place(*[x.detach().clone() for x in tensors]))
        for y in results:
            between(y)
        return results_and_gradients(row, tensors, results) if row.has_gradient else results

    monkeypatch.setattr(remat_executor, "SMALL", 0)  # or the table's small results would all be roots
    expected = run("cpu")
    assert_same_bits(run("cpu+remat", lambda y: y.device.rematable and flow.remat.evict(y)), expected)


@rows(lambda row: row.has_gradient)
def test_under_hooks_and_a_checkpoint_each_gradient_has_the_same_bits(row):
    def run(call):
        tensors = with_gradients(row, inputs_of(row))
        return results_and_gradients(row, tensors, call(row.run, tensors))

    def through_a_file(function, tensors):
        with flow.autograd.graph.saved_tensors_hooks(lambda x: x.clone().offload(), lambda x: x.load()):
            return function(tensors)

    expected = run(lambda function, tensors: function(tensors))
    assert_same_bits(run(flow.utils.checkpoint.checkpoint), expected)
    assert_same_bits(run(through_a_file), expected)


@rows(lambda row: row.traces, quick=2)
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_in_a_graph_results_and_gradients_have_the_same_bits(row, place, request, monkeypatch):
    """With fusion, which for one op's own chains changes nothing, and at a second call."""
    monkeypatch.setattr(table_row, "DEVICE", str(request.getfixturevalue("cuda")) if place == "cuda" else place)

    monkeypatch.setattr(table_row.OURS, "manual_seed", lambda seed: None)  # a Graph's caller does the seeding

    def run(*tensors):
        results = row.run(tensors)
        if row.in_place:
            results.append(row.in_place(*[x.detach().clone() for x in tensors]))
        return results_and_gradients(row, tensors, results) if row.has_gradient else results

    graph = flow.nn.Graph.trace(run)
    if (row.name, place) == ("mul broadcast", "cuda"):  # the pass on rows takes this gradient's sum, in another order
        fused, eager = (call(*with_gradients(row, inputs_of(row))) for call in (graph, run))
        for actual, expected in zip(fused, eager, strict=True):
            assert_close(exact(actual), exact(expected), 1e-6, 1e-6)
        (graph := flow.nn.Graph.trace(run)).config.enable_fusion(False)
    graph(*with_gradients(row, inputs_of(row)))
    expected, actual = (flow.manual_seed(0) and call(*with_gradients(row, inputs_of(row))) for call in (run, graph))
    assert_same_bits(actual, expected)


@rows(lambda row: not row.traces)
def test_a_graph_refuses_what_depends_on_values(row, monkeypatch):
    monkeypatch.setattr(table_row.OURS, "manual_seed", lambda seed: None)
    with pytest.raises(flow.nn.graph.TraceError, match=r"tests.ops.*line \d+"):
        flow.nn.Graph.trace(lambda *tensors: row.run(tensors))(*inputs_of(row))
