"""Random shapes, strides and windows against NumPy.

The values are small whole numbers, so every sum is exact in any order and one wrong term shows.
"""

import math

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import minitensor as flow
from tests.ops import references
from tests.ops.checks import assert_matches, contiguous, gapped, gradients, transposed
from tests.ops.table.row import FLOATS, OURS, tensor
from tests.support import assert_same

layouts = st.sampled_from([contiguous, transposed, gapped])
floats = st.sampled_from(FLOATS)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def whole(shape, dtype, reach=3):
    return np.array(np.random.default_rng(math.prod(shape)).integers(-reach, reach + 1, shape), dtype)


def variable(array, layout):
    return layout(array).detach().requires_grad_()


@st.composite
def convolutions(draw):
    """The shapes of an input and a weight, then stride, padding, dilation and groups."""
    taps, stride, padding, dilation = draw(pairs(1, 4)), draw(pairs(1, 4)), draw(pairs(0, 4)), draw(pairs(1, 3))
    groups = draw(st.sampled_from([1, 1, 1, 2, 3]))
    channels, filters = (draw(st.sampled_from([1, 2, 3, 7, 15, 16, 17, 33, 70, 0])) for _ in range(2))
    least = (max((size - 1) * gap + 1 - 2 * side, 1) for size, gap, side in zip(taps, dilation, padding, strict=True))
    image = [size + draw(st.integers(0, 9)) for size in least]
    batch = draw(st.sampled_from([1, 2, 3, 0]))
    return (batch, groups * channels, *image), (groups * filters, channels, *taps), stride, padding, dilation, groups


ONE, NONE = (1, 1), (0, 0)


@settings(max_examples=200)
@given(convolutions(), floats, layouts, layouts)
@example(((1, 200, 5, 5), (70, 200, 3, 3), ONE, ONE, ONE, 1), "float32", contiguous, contiguous)  # blocks of depth
@example(((2, 1300, 3, 3), (130, 1300, 1, 1), ONE, NONE, ONE, 1), "float32", contiguous, contiguous)
@example(((1, 20, 4, 4), (1300, 20, 1, 1), (2, 2), NONE, ONE, 1), "float64", contiguous, transposed)
@example(((3, 3, 67, 61), (9, 3, 7, 7), (2, 2), (3, 3), ONE, 1), "float32", contiguous, contiguous)  # a split sum
@example(((2, 18, 41, 43), (5, 18, 3, 3), ONE, ONE, ONE, 1), "float64", contiguous, contiguous)
@example(((1, 17, 26, 27), (2, 17, 25, 25), ONE, NONE, ONE, 1), "float32", gapped, contiguous)  # more taps than a block
@example(((2, 40, 9, 9), (40, 1, 3, 3), (2, 1), ONE, ONE, 40), "float32", contiguous, contiguous)  # depthwise
@example(((1, 2, 3, 3), (2, 2, 2, 2), (2**31 - 1, 50), (0, 30), (1, 40), 1), "float32", contiguous, contiguous)
def test_conv2d(geometry, dtype, image_layout, weight_layout):
    x_shape, weight_shape, *how = geometry
    x, weight, bias = (whole(shape, "float64") for shape in (x_shape, weight_shape, weight_shape[:1]))
    inputs = [
        variable(x.astype(dtype), image_layout),
        *(variable(a.astype(dtype), weight_layout) for a in (weight, bias)),
    ]
    y = flow.conv2d(*inputs, *how)
    assert_same(y, references.conv2d(x, weight, bias, *how))
    dy = whole(y.shape, dtype)
    found = gradients([y], inputs, [image_layout(dy)])
    for actual, expected in zip(found, references.conv2d_grads(dy, x, weight, *how), strict=True):
        assert_same(actual, expected)


images = st.tuples(st.sampled_from([1, 2, 0]), st.sampled_from([1, 3, 16, 19, 70, 0]), *[st.integers(1, 11)] * 2)


@st.composite
def windows(draw, shape, most_dilation):
    """Kernel size, stride, padding, dilation and ceil_mode, and the windows that they give along each axis."""
    taps, stride, dilation = draw(pairs(1, 4)), draw(pairs(1, 4)), draw(pairs(1, most_dilation))
    padding, ceil_mode = tuple(draw(st.integers(0, size // 2)) for size in taps), draw(st.booleans())
    axes = [
        references.sliding(*axis, ceil_mode) for axis in zip(shape[2:], taps, stride, padding, dilation, strict=True)
    ]
    assume(all(axes))
    return (taps, stride, padding, dilation, ceil_mode), axes


def check_max_pool(pool, shape, axes, dtype, layout):
    x = whole(shape, dtype, reach=10)
    x[x == 10], x[x < -3] = np.nan, -np.inf
    leaf = variable(x, layout)
    y, places = pool(leaf)
    expected, winners = references.max_pool(x, *axes)
    assert_same(y, expected)
    assert_same(places, winners)
    dy, dx = whole(y.shape, dtype), np.zeros(shape)
    np.add.at(dx, (*np.indices(y.shape)[:2], *divmod(winners, shape[3])), dy)
    assert_same(gradients([y], [leaf], [layout(dy)])[0], dx)


def check_average_pool(pool, reference, shape, dtype, layout):
    x = whole(shape, dtype)
    y = pool(leaf := variable(x, layout))
    assert_matches(y, reference(x))
    dy, pixels = whole(y.shape, dtype), shape[2] * shape[3]
    responses = reference(np.eye(pixels).reshape(pixels, *shape[2:]))
    assert_matches(gradients([y], [leaf], [layout(dy)])[0], np.einsum("ncij,pij->ncp", dy, responses).reshape(shape))


@given(images, floats, layouts, st.data())
def test_max_pool(shape, dtype, layout, data):
    options, axes = data.draw(windows(shape, 3))
    if all(set(window) & set(range(size)) for axis, size in zip(axes, shape[2:], strict=True) for window in axis):
        check_max_pool(lambda x: OURS.max_pool2d(x, *options, return_indices=True), shape, axes, dtype, layout)
    else:
        with pytest.raises(RuntimeError, match="only padding"):
            OURS.max_pool2d(tensor(whole(shape, dtype)), *options)


@given(images, floats, layouts, st.booleans(), st.sampled_from([None, 5, -2]), st.data())
def test_average_pool(shape, dtype, layout, count_padding, divisor, data):
    (*window, _, ceil_mode), axes = data.draw(windows(shape, 1))
    check_average_pool(
        lambda x: OURS.avg_pool2d(x, *window, ceil_mode, count_padding, divisor),
        lambda x: references.average_pool(x, *axes, count_padding, divisor),
        shape,
        dtype,
        layout,
    )


@settings(max_examples=50)
@given(images, pairs(0, 13), floats, layouts)
def test_adaptive_pools(shape, size, dtype, layout):
    axes = list(map(references.adaptive, shape[2:], size))
    check_max_pool(lambda x: OURS.adaptive_max_pool2d(x, size, True), shape, axes, dtype, layout)
    check_average_pool(
        lambda x: OURS.adaptive_avg_pool2d(x, size), lambda x: references.average_pool(x, *axes), shape, dtype, layout
    )


@st.composite
def products(draw):
    rows, depth, columns = (draw(st.integers(0, 18) | st.sampled_from([31, 49, 65, 130])) for _ in range(3))
    batches = draw(npst.mutually_broadcastable_shapes(num_shapes=2, max_dims=2, min_side=0, max_side=3)).input_shapes
    matrices = (*batches[0], rows, depth), (*batches[1], depth, columns)
    return [draw(st.sampled_from([shape, shape, shape, (depth,)])) for shape in matrices]


def summed_to(array, shape):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(dim for dim, size in enumerate(shape) if size == 1), keepdims=True)


@settings(max_examples=200)
@given(products(), st.sampled_from([*FLOATS, "int64", "int8"]), layouts, layouts)
@example([(5, 30011), (30011, 7)], "float32", contiguous, transposed)  # the depth is split
@example([(2, 9, 1601), (2, 1601, 35)], "int64", transposed, contiguous)
@example([(100003,), (100003,)], "float64", gapped, gapped)
@example([(301, 1000), (1000, 1403)], "float32", transposed, transposed)  # several blocks each way
def test_matmul(shapes, dtype, left_layout, right_layout):
    a, b = (whole(shape, "float64") for shape in shapes)
    inputs = [left_layout(a.astype(dtype)), right_layout(b.astype(dtype))]
    assert_same(flow.matmul(*inputs), np.asarray(a @ b).astype("int64").astype(dtype))
    if dtype in FLOATS and a.ndim > 1 and b.ndim > 1:
        y = flow.matmul(*(inputs := [x.detach().requires_grad_() for x in inputs]))
        da, db = gradients([y], inputs, [left_layout(dy := whole(y.shape, dtype))])
        assert_same(da, summed_to(dy @ b.mT, a.shape))
        assert_same(db, summed_to(a.mT @ dy, b.shape))


@st.composite
def scrambled(draw, sizes, dtypes):
    """A tensor whose dimensions are permuted and may have gaps, and an array with the same layout."""
    array = whole(shape := draw(sizes), draw(dtypes), reach=50)
    order = draw(st.permutations(range(len(shape))))
    index = (*(slice(None, None, draw(st.sampled_from([1, 1, 2]))) for _ in shape), ...)
    return tensor(array)[index].permute(order), array[index].transpose(order)


long_shapes = (
    st.tuples(
        st.sampled_from([1, 15, 17, 511, 513, 1100, 8191, 8193, 17000]),
        st.lists(st.integers(1, 4) | st.just(18), max_size=3),
    )
    .flatmap(lambda sizes: st.permutations([sizes[0], *sizes[1]]))
    .filter(lambda shape: math.prod(shape) < 400_000)
)


@given(scrambled(long_shapes, st.sampled_from(["float32", "int64"])), st.booleans(), st.data())
def test_reductions(both, keepdim, data):
    x, array = both
    dims = tuple(data.draw(st.lists(st.integers(0, x.ndim - 1), min_size=1, unique=True)))
    assert_same(x.sum(dims, keepdim), array.sum(dims, keepdims=keepdim))
    assert_same(x.amax(dims, keepdim), array.max(dims, keepdims=keepdim))
    assert_same(x.argmin(dims[0], keepdim), array.argmin(dims[0], keepdims=keepdim))
    assert_same(x.argmax(), array.argmax())


def test_reduction_with_two_long_dimensions():
    array = whole((1030, 1100), "float32")
    for dim in (0, 1):
        assert_same(tensor(array).sum(dim), array.sum(dim))


@settings(max_examples=40)
@given(scrambled(long_shapes, st.just("float32")), st.booleans(), st.data())
def test_topk(both, largest, data):
    x, array = both
    dim = data.draw(st.integers(0, x.ndim - 1))
    k = data.draw(st.integers(0, x.shape[dim]) | st.just(x.shape[dim]))
    expected = np.argsort(-array if largest else array, dim, kind="stable").take(np.arange(k), dim)
    assert_same(x.topk(k, dim, largest).indices, expected)


small = scrambled(npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6), st.just("float32"))


@st.composite
def regrouped(draw, shape):
    """A shape with as many elements, whose dimensions split and merge those given."""
    factors = [factor for size in shape for factor in {4: (2, 2), 6: draw(st.permutations([2, 3]))}.get(size, [size])]
    cuts = sorted(draw(st.lists(st.integers(0, len(factors)), max_size=4)))
    return [math.prod(factors[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@settings(max_examples=300)
@given(small, st.data())
def test_view_works_exactly_when_numpy_needs_no_copy(both, data):
    x, array = both
    shape = data.draw(regrouped(array.shape))
    expected = array.reshape(shape)
    assert_same(x.reshape(shape), expected)
    if np.shares_memory(expected, array) or not array.size:
        assert_same(x.view(shape), expected)
        assert x.reshape(shape).untyped_storage() is x.untyped_storage()
    else:
        with pytest.raises(RuntimeError, match="cannot be viewed"):
            x.view(shape)


def forwards(item):
    return slice(item.stop, item.start, -item.step) if isinstance(item, slice) and (item.step or 1) < 0 else item


@settings(max_examples=200)
@given(small, st.data())
def test_slicing(both, data):
    x, array = both
    index = data.draw(npst.basic_indices(array.shape, allow_newaxis=True))
    index = tuple(map(forwards, index)) if isinstance(index, tuple) else forwards(index)
    assert_same(x[index], array[index])
    values = whole(array[index].shape, "float32")
    leaf, expected = x.detach().requires_grad_(), np.zeros(array.shape)
    expected[index] = values
    assert_same(gradients([leaf[index]], [leaf], [tensor(values)])[0], expected)
    x[index], array[index] = tensor(values), values
    assert_same(x, array)


@pytest.mark.parametrize(("groups", "stride", "padding", "dilation"), [(1, 1, 0, 1), (2, 3, 2, 2), (4, 2, 1, 1)])
def test_the_input_gradient_of_a_filter_nearly_as_long_as_its_input(plain, groups, stride, padding, dilation):
    x = flow.zeros(3, 4, 300 * dilation + 4, device=plain, requires_grad=True)
    weight = flow.randint(-3, 4, (4, 4 // groups, 300), device=plain).float()
    y = flow.nn.functional.conv1d(x, weight, None, stride, padding, dilation, groups)
    y.backward(dy := flow.randint(-3, 4, y.shape, device=plain).float())
    expected, share = np.zeros((3, 4, x.shape[2] + 2 * padding), np.float32), 4 // groups
    for filter, place in np.ndindex(*y.shape[1:]):
        channels = expected[:, filter // share * share :][:, :share]
        terms = dy.cpu().numpy()[:, filter, place, None, None] * weight.cpu().numpy()[filter]
        channels[..., place * stride :: dilation][..., :300] += terms
    assert_same(x.grad, expected[..., padding:][..., : x.shape[2]])
