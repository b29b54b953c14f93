"""Volumes, windows, sampling and resized bytes against PyTorch, over more geometries than the op table has."""

import itertools

import numpy as np
import pytest

import minitensor as flow

torch = pytest.importorskip("torch")


def outcome(library, call, arrays):
    tensors = [library.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    results = call(library.nn.functional, *tensors)
    results = list(results) if isinstance(results, tuple) else [results]
    if results[0].requires_grad:
        seed = library.tensor(np.random.default_rng(1).standard_normal(tuple(results[0].shape))).to(results[0].dtype)
        results += library.autograd.grad(results[0], [x for x in tensors if x.requires_grad], seed)
    return [y.detach().numpy() for y in results]


def check(call, *inputs):
    """Each input is an array, or the shape of a random one."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(x) if isinstance(x, tuple) else x for x in inputs]
    for ours, theirs in zip(outcome(flow, call, arrays), outcome(torch, call, arrays), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11, strict=True)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((3, 4, 2, 3, 2), {"stride": (2, 3, 2)}),
        ((3, 4, 1, 1, 1), {}),
        ((3, 4, 1, 2, 2), {"padding": (0, 1, 0)}),
        ((3, 4, 3, 2, 3), {"stride": (2, 1, 3), "padding": (2, 0, 1), "dilation": (2, 1, 1)}),
        ((6, 2, 2, 3, 2), {"padding": "same", "groups": 2, "dilation": (3, 1, 1)}),
        ((4, 1, 3, 3, 3), {"padding": 1, "groups": 4}),
    ],
)
def test_conv3d(weight, options):
    check(lambda f, *tensors: f.conv3d(*tensors, **options), (2, 4, 5, 7, 6), weight, weight[:1])
    check(lambda f, *tensors: f.conv3d(*tensors, **options), (4, 5, 7, 6), weight)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"stride": (3, 1, 2), "padding": (2, 1, 0), "output_padding": (2, 0, 1), "groups": 2},
        {"dilation": (3, 2, 1), "output_padding": (2, 1, 0), "padding": 1},
        {"stride": (4, 1, 1), "dilation": (2, 1, 1)},
    ],
)
def test_conv_transpose3d(options):
    bias = (3 * options.get("groups", 1),)
    check(lambda f, *tensors: f.conv_transpose3d(*tensors, **options), (2, 4, 3, 4, 2), (4, 3, 3, 2, 2), bias)


@pytest.mark.parametrize(("dilation", "stride"), [(1, 1), (1, (3, 2)), (2, (4, 3)), ((3, 1), 2)])
def test_unfold_and_fold(dilation, stride):
    window = (3, 2), dilation, (2, 1), stride
    check(lambda f, x: f.unfold(x, *window), (2, 3, 7, 6))
    check(lambda f, x: f.fold(f.unfold(x, *window).square(), (7, 6), *window), (3, 7, 6))


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling_of_volumes(ceil_mode):
    shape, window = (2, 2, 6, 7, 5), ((3, 2, 2), (2, 3, 1), (1, 1, 0))
    tied = np.random.default_rng(0).integers(0, 3, shape).astype("float64")
    check(lambda f, x: f.max_pool3d(x, *window, (2, 1, 2), ceil_mode, True), tied)
    for counted, divisor in ((True, None), (False, None), (True, 5)):
        check(lambda f, x: f.avg_pool3d(x, *window, ceil_mode, counted, divisor), shape)  # noqa: B023
    check(lambda f, x: f.adaptive_max_pool3d(x, (4, None, 2), True), tied)
    check(lambda f, x: f.adaptive_avg_pool3d(x, (4, 9, None)), shape[1:])


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode, padding, align_corners):
    def sample(f, x, grid):
        return f.grid_sample(x, grid * 2, mode, padding, align_corners)

    check(sample, (2, 3, 4, 5), (2, 6, 7, 2))
    check(sample, (2, 3, 1, 2), (2, 6, 7, 2))
    on_edges = np.array(list(itertools.product(np.arange(-13, 14) / 8, repeat=2))).reshape(1, 27, 27, 2)
    check(sample, (1, 2, 4, 5), on_edges)
    if mode != "bicubic":
        check(sample, (2, 3, 3, 4, 5), (2, 2, 6, 7, 3))


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("align_corners", [False, True])
def test_affine_grid(align_corners):
    check(lambda f, theta: f.affine_grid(theta, (2, 1, 4, 1), align_corners), (2, 2, 3))
    check(lambda f, theta: f.affine_grid(theta, (2, 1, 2, 4, 5), align_corners), (2, 3, 4))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resized_bytes_are_the_same(mode, align_corners, antialias):
    for channels, size in ((3, (16, 11)), (1, (80, 59)), (5, (37, 3)), (3, (1, 100))):
        image = np.random.default_rng(0).integers(0, 256, (2, channels, 37, 53), "uint8")
        check(lambda f, x: f.interpolate(x, size, None, mode, align_corners, None, antialias), image)  # noqa: B023


def test_lanczos():
    image = np.random.default_rng(0).integers(0, 256, (2, 3, 37, 53), "uint8")
    for x, size in itertools.product((image, image / 255), ((16, 11), (80, 53), (1, 100))):
        check(lambda f, x: f.interpolate(x, size, mode="lanczos", antialias=True), x)  # noqa: B023


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_norms_of_windows_and_unpooling(axes):
    shape = (2, 5, 7, 6, 5)[: 2 + axes]

    def there_and_back(f, x):
        pooled = getattr(f, f"max_pool{axes}d")(x, 3, 2, 1, return_indices=True)
        return getattr(f, f"max_unpool{axes}d")(*pooled, 3, 2, 1, x.shape[2:])

    check(there_and_back, shape)
    for power in (2, 1.5, np.inf, -np.inf):
        check(lambda f, x: getattr(f, f"lp_pool{axes}d")(f.relu(x + 1), power, 2, 3, True), shape)  # noqa: B023
    check(lambda f, x: f.local_response_norm(x, 1 + axes, 0.5, 0.6, 2.0), shape)
    check(lambda f, x: f.channel_shuffle(x, 2), (2, 6, *shape[2:]))


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_ctc_loss(reduction, zero_infinity):
    """Among the samples are repeated labels, no labels, no steps, and more labels than steps."""
    steps, lengths = (70, 41, 3, 9, 0, 4), (9, 5, 4, 0, 0, 4)
    rows = np.random.default_rng(0).integers(0, 3, (6, 10))
    joined = np.concatenate([row[:length] for row, length in zip(rows, lengths, strict=True)])

    def loss(*sizes):
        return lambda f, x, targets: f.ctc_loss(x, targets, *sizes, 3, reduction, zero_infinity)

    check(loss(steps, lengths), (70, 6, 5), rows)
    check(loss(steps, lengths), (70, 6, 5), joined)
    check(loss((8,), (3,)), (8, 5), rows[0, :3])


@pytest.mark.parametrize("shapes", [((16, 8), (3, 8, 4)), ((3, 4, 8), (8, 16)), ((4, 16), (16, 8))])
def test_grouped_mm(shapes):
    """Whole numbers make the sums exact, since PyTorch takes no float64."""
    a, b = (np.random.default_rng(0).integers(-9, 9, shape).astype("float32") for shape in shapes)
    offs = np.array([4, 4, 16], "int32")
    ours, theirs = (f._grouped_mm(f.tensor(a), f.tensor(b), f.tensor(offs)).numpy() for f in (flow, torch))
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_top_level_spellings():
    """Each takes its arguments in another order than its namesake in `nn.functional`, or numbers for its words."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((2, 4, 3, 2)), *rng.uniform(1, 2, (4, 4)), rng.standard_normal((2, 2, 3))]

    def results(f):
        x, weight, bias, mean, variance, theta = map(f.tensor, arrays)
        grid, labels = f.affine_grid_generator(theta, (2, 1, 3, 3), True), f.tensor([[1]] * 4)
        yield f.batch_norm(x, weight, bias, mean, variance, False, 0.1, 0.5, True)
        yield f.instance_norm(x, weight, bias, mean, variance, True, 0.3, 0.5, True)
        yield from (mean, variance, *f.adaptive_max_pool1d(x[0], 1))
        yield from (f.layer_norm(x[..., 0].mT, (4,), weight, bias, 0.5, False), f.group_norm(x, 2, weight, bias))
        yield from (f.grid_sampler(x, grid, *modes, False) for modes in ((0, 1), (1, 2), (2, 0)))
        yield from (f.ctc_loss(x[..., 0], labels, (2,) * 4, (1,) * 4, 0, reduction) for reduction in range(3))

    for ours, theirs in zip(results(flow), results(torch), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-9, atol=1e-11, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: f.conv3d(x.float(), x.float()),
        lambda f, x: f.conv_transpose3d(x, x.float()),
        lambda f, x: f.max_pool3d(x, 2),
        lambda f, x: f.adaptive_avg_pool3d(x, 2),
        lambda f, x: f.max_unpool2d(*f.max_pool2d(x[0], 2, return_indices=True), 2),
        lambda f, x: f.grid_sample(x, x, align_corners=True),
    ],
)
def test_dtypes_under_autocast(call):
    def name(library):
        with library.autocast("cpu"):
            return str(call(library.nn.functional, library.ones(1, 1, 3, 3, 3).bfloat16()).dtype).partition(".")[2]

    assert name(flow) == name(torch)
