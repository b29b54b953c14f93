"""The functions on tensors are held to Pillow's results, and to formulas where Pillow has none."""

import numpy as np
import pytest

import minitensor as flow
from minitensor.vision import transforms as T
from minitensor.vision.transforms import InterpolationMode as Mode
from minitensor.vision.transforms import functional as F
from minitensor.vision.transforms import v2
from tests.support import assert_close, assert_same

Image = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")

PIXELS = np.random.default_rng(0).integers(10, 240, (3, 24, 31), np.uint8)
PICTURE = Image.fromarray(PIXELS.transpose(1, 2, 0))
CORNERS = [[0, 0], [30, 0], [30, 23], [0, 23]]
slow = pytest.mark.slow


def planes(image):
    return np.asarray(image).transpose(2, 0, 1).astype(int)


def for_both(function):
    """The results for the Pillow image, and for the same image in a batch of tensors."""
    batch = flow.tensor(np.stack([PIXELS // 2, PIXELS]))
    result = function(batch)
    assert result.dtype is flow.uint8
    return planes(function(PICTURE)), result[1].numpy().astype(int)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (F.invert, ImageOps.invert),
        (F.hflip, ImageOps.mirror),
        (lambda x: F.posterize(x, 3), lambda x: ImageOps.posterize(x, 3)),
        (lambda x: F.solarize(x, 100), lambda x: ImageOps.solarize(x, 100)),
        (lambda x: F.crop(x, -2, 25, 9, 10), lambda x: x.crop((25, -2, 35, 7))),
        (lambda x: F.crop(x, 30, -9, 2, 3), lambda x: Image.new("RGB", (3, 2))),
        (lambda x: F.pad(x, (1, -2), (7, 8, 9)), lambda x: ImageOps.expand(x, (1, -2), (7, 8, 9))),
        (lambda x: F.ten_crop(x, (4, 5))[6], lambda x: ImageOps.mirror(x).crop((26, 0, 31, 4))),
        pytest.param(F.equalize, ImageOps.equalize, marks=slow),
        pytest.param(lambda x: F.rotate(x, 90, expand=True), lambda x: x.rotate(90, expand=True), marks=slow),
        pytest.param(lambda x: F.affine(x, 0, (3, -2), 1, 0), lambda x: x.rotate(0, translate=(3, -2)), marks=slow),
    ],
)
def test_both_forms_give_pillows_bytes(function, expected):
    for result in for_both(function):
        assert_same(result, planes(expected(PICTURE)))


@slow
@pytest.mark.parametrize(
    "function",
    [
        F.autocontrast,
        lambda x: F.adjust_gamma(x, 0.6, 1.1),
        lambda x: F.adjust_sharpness(x, 1.8),
        lambda x: v2.functional.resize(x, (9, 40)),
        lambda x: v2.functional.resize(x, 10, Mode.BICUBIC),
        lambda x: v2.functional.resize(x, 10, Mode.LANCZOS),
    ],
)
def test_bytes_are_within_a_level_of_pillows(function):
    picture, tensor = for_both(function)
    assert abs(picture - tensor).max() <= 1 < abs(picture - PIXELS[:, :1, :1]).max()


@slow
@pytest.mark.parametrize(
    "warp",
    [
        lambda x: F.rotate(x, 31, fill=(1, 2, 3)),
        lambda x: F.rotate(x, 17, expand=True, center=(3, 5)),
        lambda x: F.affine(x, 20, (2, -3), 1.2, (10, 5), center=(4, 6)),
        lambda x: F.perspective(x, CORNERS, [[3, 2], [28, 4], [26, 20], [1, 22]], Mode.NEAREST),
    ],
)
def test_warps_take_the_pixels_that_pillow_takes_but_for_ties(warp):
    picture, tensor = for_both(warp)
    assert (picture == tensor).mean() > 0.99


def test_affine_turns_clockwise_and_shears_against_its_angle():
    assert F.affine(PICTURE, 30, (0, 0), 1, 0) == PICTURE.rotate(-30)
    sheared = PICTURE.transform(PICTURE.size, Image.Transform.AFFINE, (1, 0.25, 0, 0, 1, 0))
    assert F.affine(PICTURE, 0, (0, 0), 1, np.degrees(np.arctan(0.25)), center=(0, 0)) == sheared


def test_perspective_moves_the_start_points_to_the_end_points():
    moved = F.perspective(PICTURE, CORNERS, [[2 * x, y + 1] for x, y in CORNERS], Mode.NEAREST)
    assert_same(planes(moved)[:, 1:, ::2], PIXELS[:, :-1, :16])


@slow
def test_gaussian_blur():
    across, down = (np.exp(-0.5 * (np.arange(-n, n + 1) / sigma) ** 2) for n, sigma in ((1, 0.8), (2, 1.1)))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(PIXELS, ((0, 0), (2, 2), (1, 1)), "reflect"), (5, 3), (1, 2)
    )
    expected = np.einsum("chwyx,y,x->chw", windows, down / down.sum(), across / across.sum())
    assert_close(F.gaussian_blur(flow.tensor(PIXELS).float(), (3, 5)), expected)
    assert abs(planes(F.gaussian_blur(PICTURE, (3, 5))) - expected).max() < 0.501


def test_resizing_without_antialias_skips_pixels():
    row = flow.tensor([[[9.0, 2, 4, 9]]])
    assert T.Resize((1, 1), antialias=False)(row).item() == 3 < T.Resize((1, 1))(row).item()


def test_every_level_survives_a_change_of_dtype():
    levels = flow.arange(256).byte().view(1, 16, 16)
    for dtype, white in (flow.float32, 1), (flow.int16, 255 * 128):
        wide = T.ConvertImageDtype(dtype)(levels)
        assert (wide.dtype, wide.max().item()) == (dtype, white)
        assert_same(F.convert_image_dtype(wide, flow.uint8), levels)


@pytest.mark.parametrize(
    ("kind", "arguments", "function"),
    [
        (T.RandomInvert, (), F.invert),
        (T.RandomEqualize, (), F.equalize),
        (T.RandomAutocontrast, (), F.autocontrast),
        (T.RandomPosterize, (2,), F.posterize),
        (T.RandomSolarize, (99,), F.solarize),
        (T.RandomAdjustSharpness, (2,), F.adjust_sharpness),
        (T.RandomGrayscale, (), lambda x: x.convert("L").convert("RGB")),
    ],
)
def test_a_class_calls_its_function_or_nothing(kind, arguments, function):
    assert kind(*arguments, p=1)(PICTURE) == function(PICTURE, *arguments) != PICTURE
    assert kind(*arguments, p=0)(PICTURE) is PICTURE


def test_random_warps_draw_across_their_ranges():
    flow.manual_seed(0)
    affine = T.RandomAffine(10, (0.1, 0.5), (1, 2), (1, 2, 3, 4))
    draws = np.array([np.hstack(list(affine.make_params([PICTURE]).values())) for _ in range(300)])
    assert_close(draws.min(0), [-10, -3, -12, 1, 1, 3], rtol=0.05)
    assert_close(draws.max(0), [10, 3, 12, 2, 2, 4], rtol=0.05)
    moves = np.array([np.subtract(*T.RandomPerspective.get_params(31, 24, 0.5)) for _ in range(100)])
    assert_same(moves.min(0) + moves.max(0), [[-7, -6], [7, -6], [7, 6], [-7, 6]])
    assert T.RandomRotation((30, 30))(PICTURE) == T.RandomAffine((-30, -30))(PICTURE) == PICTURE.rotate(30)
    assert T.RandomPerspective(0, p=1)(PICTURE) == PICTURE != T.RandomPerspective(p=1)(PICTURE)


@slow
def test_transforms_work_on_a_gpu(cuda):
    steps = T.CenterCrop(28), T.Resize(12), T.RandomRotation((20, 20), Mode.BILINEAR), T.Normalize([0.5] * 3, [2] * 3)
    image = flow.tensor(PIXELS) / 255
    result = T.Compose(steps)(image.to(cuda))
    assert result.device == cuda
    assert_close(result, T.Compose(steps)(image))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.pad(x, -16), "pad: .* leaves nothing"),
        (lambda x: F.pad(x, 1, (1, 2)), "pad: fill .* 3 channels"),
        (lambda x: F.five_crop(x, 25), "five_crop: cannot take"),
        (lambda x: F.adjust_hue(x, 0.6), "adjust_hue: .* 0.6"),
        (lambda x: F.adjust_contrast(x, -1), "adjust_contrast: .* -1"),
        (lambda x: F.gaussian_blur(x, 4), "gaussian_blur: .* odd"),
        (lambda x: F.rotate(x, 5, Mode.BOX), "rotate: box"),
        (lambda x: F.perspective(x, CORNERS, [[0, 0]] * 4), "perspective: .* a line"),
        (lambda x: T.RandomRotation(-1), "RandomRotation: degrees"),
        (lambda x: T.RandomAffine(0, (2, 0)), "RandomAffine: translate"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(flow.tensor(PIXELS))
