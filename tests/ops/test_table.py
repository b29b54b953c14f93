"""The checks that every row of the op table goes through."""

import inspect
import math
import re

import numpy as np
import pytest

import minitensor as flow
from minitensor.base import mode
from tests.ops.checks import (
    DTYPES,
    LAYOUTS,
    assert_gradient,
    assert_matches,
    assert_same_bits,
    can_be_tagged,
    check_values,
    contiguous,
    gapped,
    gradients,
    inputs_of,
    noise_like,
    results_and_gradients,
    rows,
    tagged,
    with_gradients,
)
from tests.ops.table import REFUSALS, ROWS
from tests.ops.table import row as table_row
from tests.ops.table.row import OURS, N, tensor
from tests.support import assert_same, run_python, to_array

SHARED_ELEMENTS = 200_000  # enough for any kernel to be cut into parts

# Sums of float32 are taken in float64, which all but hides a change in their order.
precisions = pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])


def has_batch(row):
    return any(N in x.shape for x in row.inputs)


def as_function(row, tensors):
    """The row as a function of its variables alone, and their values."""

    def function(variables):
        given = dict(zip(row.variables, variables, strict=True))
        return [y for y in row.run([given.get(place, x) for place, x in enumerate(tensors)]) if y.requires_grad]

    return function, [tensors[place] for place in row.variables]


def check_second_gradient(row):
    function, points = as_function(row, inputs_of(row, "float64"))
    count, leaves = len(points), [x.detach().requires_grad_() for x in points]
    seeds = noise_like(function(leaves))

    def backward(values):
        return gradients(function(values[:count]), values[:count], values[count:], create_graph=True)

    for recorded, plain in zip(backward(leaves + seeds), gradients(function(leaves), leaves, seeds), strict=True):
        assert_matches(recorded, plain)
    assert_gradient(backward, points + seeds)


@rows()
@pytest.mark.parametrize("dtype", DTYPES)
def test_values(row, dtype):
    if dtype in row.dtypes:
        check_values(row, inputs_of(row, dtype), dtype)
    else:
        with pytest.raises(RuntimeError, match=f"{row.name.split()[0]}.*{dtype}"):
            row.run(inputs_of(row, dtype))


@rows(quick=2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(row, layout):
    check_values(row, inputs_of(row, layout=layout), row.usual_dtype)


@pytest.mark.slow
@rows()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs_of_every_dtype(row, layout):
    for dtype in row.dtypes:
        check_values(row, inputs_of(row, dtype, layout), dtype)


@rows(lambda row: row.empty and has_batch(row))
def test_empty_inputs(row):
    tensors = with_gradients(row, inputs_of(row, n=0))
    results = check_values(row, tensors, row.usual_dtype)
    found = results_and_gradients(row, tensors, results)[len(results) :]
    for place, gradient in zip(row.variables, found, strict=True):
        assert gradient.shape == tensors[place].shape
        if not any(y.numel() for y in results):
            assert_same(gradient, np.zeros(gradient.shape))


@rows(lambda row: row.zero_dim)
def test_zero_dim_inputs(row):
    check_values(row, inputs_of(row, zero_dim=True), row.usual_dtype)
    if row.has_gradient and not row.name.startswith("var"):  # the variance of one value is NaN
        assert_gradient(*as_function(row, inputs_of(row, "float64", zero_dim=True)))


@rows(lambda row: row.has_gradient)
def test_gradient(row):
    assert row.run(with_gradients(row, inputs_of(row, "float64")))[0].requires_grad
    assert_gradient(*as_function(row, inputs_of(row, "float64")))


@rows(lambda row: row.has_gradient, quick=4)
def test_second_gradient(row):
    check_second_gradient(row)


@rows(lambda row: row.has_gradient, quick=4)
def test_gradient_of_strided_inputs(row):
    plain = results_and_gradients(row, with_gradients(row, inputs_of(row)))
    tensors = with_gradients(row, [x.detach() for x in inputs_of(row, layout=gapped)])
    strided = results_and_gradients(row, tensors, prepare_seed=lambda seed: gapped(to_array(seed)))
    for actual, expected in zip(strided, plain, strict=True):
        assert_matches(actual, expected)


@rows(lambda row: row.in_place)
@pytest.mark.parametrize("layout", [contiguous, gapped])
def test_in_place(row, layout):
    expected, (target, *others) = row.run(inputs_of(row)), inputs_of(row, layout=layout)
    assert row.in_place(target, *others) is target
    assert_same_bits([target], expected)
    assert target._version > 0
    if layout is gapped:
        assert (to_array(target._base) == 77).sum() >= target._base.numel() - target.numel()


@rows(lambda row: row.in_place and row.has_gradient)
def test_gradient_in_place(row):
    tensors = with_gradients(row, inputs_of(row, "float64"))
    written = row.in_place(tensors[0].clone(), *tensors[1:])
    pairs = zip(results_and_gradients(row, tensors, [written]), results_and_gradients(row, tensors), strict=True)
    for actual, expected in pairs:
        assert_matches(actual, expected)


@rows(lambda row: any(map(can_be_tagged, row.arrays(row.usual_dtype))), quick=4)
@precisions
def test_no_bit_depends_on_the_tag(row, dtype):
    def outcome(chosen, in_place=False):
        tensors = with_gradients(row, inputs_of(row, dtype if dtype in row.dtypes else None))
        tensors = [tagged(x) if place in chosen and can_be_tagged(x) else x for place, x in enumerate(tensors)]
        results = [row.in_place(tensors[0].clone(), *tensors[1:])] if in_place else None
        return results_and_gradients(
            row, tensors, results, lambda seed: tagged(seed) if "seed" in chosen and can_be_tagged(seed) else seed
        )

    everything = [*range(len(row.inputs)), "seed"]
    for in_place in {False, bool(row.in_place)}:
        expected = outcome([], in_place)
        for chosen in [everything, *([one] for one in everything)]:
            actual = outcome(chosen, in_place)
            assert [y.stride() for y in actual] == [y.stride() for y in expected]
            assert_same_bits(actual, expected)


@rows(has_batch, quick=2)
@precisions
def test_no_bit_depends_on_the_threads(row, dtype, threads):
    n = SHARED_ELEMENTS // max(math.prod(s for s in x.shape if s is not N) for x in row.inputs if N in x.shape)
    tensors, outcomes = with_gradients(row, inputs_of(row, dtype if dtype in row.dtypes else None, n=n)), []
    for count in (1, 3):
        threads(count)
        outcomes.append(results_and_gradients(row, tensors))
    assert_same_bits(*outcomes)


@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda refusal: re.sub(r"\W+", "-", refusal.pattern))
def test_refusals(refusal):
    with pytest.raises(refusal.error, match=re.compile(refusal.pattern, re.DOTALL)):
        refusal.call(OURS)


def takes_input(function):
    is_op = inspect.isfunction(function) and function.__module__.startswith("minitensor.ops")
    return is_op and next(iter(inspect.signature(function).parameters), None) == "input"


PUBLIC_NAMES = sorted({*flow.__all__, *(row.name.split()[0] for row in ROWS)})


@pytest.mark.parametrize("name", [name for name in PUBLIC_NAMES if takes_input(getattr(OURS, name, None))])
def test_a_list_is_not_taken_for_a_tensor(name):
    parameters = inspect.signature(function := getattr(OURS, name)).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    others = [tensor([[[[1.0]]]]) if "Tensor" in str(p.annotation) else 1 for p in required[1:]]
    with pytest.raises(TypeError, match=r"tensor.* not list"):
        function(
            [1.0],
            *others,
            **({"min": 0} if name in ("clamp", "clip") else {"size": 1} if name == "nonzero_static" else {}),
        )


def test_rows_have_distinct_names():
    assert len({row.name for row in ROWS}) == len(ROWS)


def test_every_registered_op_has_a_row(monkeypatch):
    # Another process lists the ops, since other tests register some of their own in this one.
    registered = run_python("""
        import importlib, pkgutil, minitensor.ops
        from minitensor.base.op import REGISTRY
        for module in pkgutil.walk_packages(minitensor.ops.__path__, "minitensor.ops."):
            importlib.import_module(module.name)
        print(*REGISTRY)
    """).split()
    seen = set()
    with mode.using(observer=lambda op, *_: seen.add(op.name)):
        for row in ROWS:
            on_meta = row.slow and row.traces  # where nothing compiles
            monkeypatch.setattr(table_row, "DEVICE", "meta" if on_meta else "cpu")
            row.run(inputs_of(row))
            if row.in_place:
                row.in_place(*inputs_of(row))
            if on_meta:
                results_and_gradients(row, with_gradients(row, inputs_of(row)))
            elif row.has_gradient:
                check_second_gradient(row)
    assert "conv2d" in registered
    # Rows meet the first in a Graph, and the rest need ranks.
    unseen = {"fused", "start_across_ranks_", "finish_across_ranks_"}
    unseen.add("unrounded_matmul")  # rows meet it in half precision
    unseen |= {"jacobi_sweep", "check_converged"}  # rows meet these in float64
    unseen.add("view_of_views")  # only autograd makes it, and tests/core/test_views.py checks it
    unseen |= {"inlined", "pack_weight", "linear_packed"}  # only passes make these, and tests/graph checks them
    unseen |= {"check_weights", "check_totals", "transposing_batch_norm"}  # of the Graphs in tests/stored
    of_gpu_passes = {"bundle", *(f"batch_norm_{piece}" for piece in ("scale", "by_scale", "grad_sums", "input_grad"))}
    assert set(registered) - seen == unseen | of_gpu_passes
