import pickle

import numpy as np
import pytest

import minitensor as flow
from minitensor.vision import Preprocessing
from minitensor.vision import transforms as T
from tests.support import assert_close, assert_same

Image = pytest.importorskip("PIL.Image")

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 10, 15), np.uint8)


@pytest.fixture(params=["pillow", "tensor"])
def run(request):
    """Apply a transform to pixels [C, H, W] in one of the two forms, and check that the form is kept."""

    def run_on_tensor(transform, pixels=PIXELS):
        return transform(flow.tensor(pixels)).numpy()

    def run_on_pillow(transform, pixels=PIXELS):
        result = transform(Image.fromarray(pixels.transpose(1, 2, 0)))
        assert isinstance(result, Image.Image)
        return np.atleast_3d(result).transpose(2, 0, 1)

    return run_on_tensor if request.param == "tensor" else run_on_pillow


def test_conversions():
    array = PIXELS.transpose(1, 2, 0)
    image = Image.fromarray(array)
    for source in (image, array, flow.tensor(PIXELS)):
        converted = T.ToTensor()(source)
        assert converted.dtype is flow.float32 and converted.is_contiguous()
        assert_same(converted, PIXELS.astype(np.float32) / 255)
    assert_same(T.PILToTensor()(image), PIXELS)
    for source in (array, flow.tensor(PIXELS), T.ToTensor()(image)):
        assert_same(np.asarray(T.ToPILImage()(source)), array)


@pytest.mark.parametrize(("mode", "value", "expected"), [("1", 1, 1.0), ("L", 255, 1.0), ("I;16", 40_000, 40_000)])
def test_only_bits_and_bytes_are_scaled(mode, value, expected):
    assert T.ToTensor()(Image.new(mode, (2, 1), value)).tolist() == [[[expected] * 2]]


def test_floats_become_bytes_unless_the_mode_is_f():
    values = flow.tensor([[-1.0, 0.5, 2.0]])
    assert np.asarray(T.ToPILImage()(values)).tolist() == [[0, 127, 255]]
    assert np.asarray(T.ToPILImage("F")(values)).tolist() == [[-1.0, 0.5, 2.0]]


@pytest.mark.parametrize("inplace", [False, True])
def test_normalize(inplace):
    batch = flow.rand(2, 3, 4, 5)
    expected = (batch.numpy() - np.reshape([1, 2, 3], (3, 1, 1))) / np.reshape([2, 4, 8], (3, 1, 1))
    result = T.Normalize([1, 2, 3], [2, 4, 8], inplace)(batch)
    assert_close(result, expected)
    assert (result is batch) == inplace


@pytest.mark.parametrize(
    ("options", "wide"),
    [
        ({"size": 5}, (5, 7)),
        ({"size": [20]}, (20, 30)),
        ({"size": 20, "max_size": 24}, (16, 24)),
    ],
)
def test_resize_keeps_the_shape_of_wide_and_tall_images(run, options, wide):
    assert run(T.Resize(**options)).shape == (3, *wide)
    assert run(T.Resize(**options), PIXELS.transpose(0, 2, 1)).shape == (3, *wide[::-1])


@pytest.mark.parametrize("size", [(4, 7), (23, 31), (10, 4), (1, 1)])
@pytest.mark.parametrize("mode", ["BILINEAR", "BICUBIC"])
def test_tensors_are_resized_as_pillow_does(size, mode):
    plane = PIXELS[0].astype(np.float32)
    expected = np.asarray(Image.fromarray(plane).resize(size[::-1], Image.Resampling[mode]))
    resize = T.Resize(size, T.InterpolationMode[mode])
    assert_same(np.asarray(resize(Image.fromarray(plane))), expected)
    assert_close(resize(flow.tensor(plane[None, None])), expected[None, None], atol=1e-4)
    assert np.abs(resize(flow.tensor(PIXELS[:1])).numpy() - expected.clip(0, 255)).max() <= 0.5001


def test_the_two_kinds_of_nearest():
    row = flow.arange(6).view(1, 1, 6)
    assert T.Resize((1, 2), T.InterpolationMode.NEAREST)(row).tolist() == [[[0, 3]]]
    assert T.Resize((1, 2), T.InterpolationMode.NEAREST_EXACT)(row).tolist() == [[[1, 4]]]


def test_center_crop(run):
    assert_same(run(T.CenterCrop((4, 8))), PIXELS[:, 3:7, 4:12])
    assert_same(run(T.CenterCrop(13)), np.pad(PIXELS, ((0, 0), (1, 2), (0, 0)))[:, :, 1:14])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_random_crop_pads(run, mode):
    expected = np.pad(PIXELS, ((0, 0), (2, 12), (1, 3)), mode)
    assert_same(run(T.RandomCrop((24, 19), (1, 2, 3, 12), padding_mode=mode)), expected)


def test_random_crop_fills(run):
    assert run(T.RandomCrop((14, 17), (1, 2), fill=(7, 8, 9)))[:, 1, 0].tolist() == [7, 8, 9]
    assert run(T.RandomCrop((12, 17), 1, fill=7))[:, 0, 0].tolist() == [7, 7, 7]
    assert run(T.RandomCrop(20, pad_if_needed=True)).shape == (3, 20, 20)


def test_random_crop_reaches_every_place(run):
    places = {PIXELS[:, top : top + 9, left : left + 13].tobytes() for top in range(2) for left in range(3)}
    assert {run(T.RandomCrop((9, 13))).tobytes() for _ in range(60)} == places


@pytest.mark.parametrize(("flip", "axis"), [(T.RandomHorizontalFlip, 2), (T.RandomVerticalFlip, 1)])
def test_flips(run, flip, axis):
    assert_same(run(flip(1)), np.flip(PIXELS, axis))
    assert_same(run(flip(0)), PIXELS)
    assert 25 < sum(np.array_equal(run(flip(0.25)), np.flip(PIXELS, axis)) for _ in range(200)) < 75


def test_random_resized_crop_keeps_to_its_ranges(run):
    coordinates = np.indices((100, 100, 1), np.uint8)[..., 0]
    crop = T.RandomResizedCrop(200, (0.2, 0.4), (1.5, 2), T.InterpolationMode.NEAREST)
    boxes = np.array([np.ptp(run(crop, coordinates)[:2], axis=(1, 2)) + 1 for _ in range(50)], float)
    areas, ratios = boxes.prod(1) / 100**2, boxes[:, 1] / boxes[:, 0]
    assert 0.19 < areas.min() < 0.23 and 0.37 < areas.max() < 0.41
    assert 1.45 < ratios.min() < 1.6 and 1.9 < ratios.max() < 2.05


def test_random_resized_crop_falls_back_on_the_middle(run):
    assert_same(run(T.RandomResizedCrop(10, (1, 1), (1, 1))), PIXELS[:, :, 2:12])


@pytest.mark.parametrize("channels", [1, 3])
def test_grayscale(run, channels):
    luma = np.tensordot([0.299, 0.587, 0.114], PIXELS, 1)
    assert_close(run(T.Grayscale(channels)).astype(float), np.stack([luma] * channels), atol=1.03)


def test_the_default_generator_resumes_random_transforms(run):
    pipeline = T.Compose([T.RandomCrop(9), T.RandomResizedCrop(6), T.RandomVerticalFlip(), T.Lambda(lambda x: x)])
    state = flow.get_rng_state()
    first = [run(pipeline).tobytes() for _ in range(5)]
    flow.set_rng_state(state)
    assert [run(pipeline).tobytes() for _ in range(5)] == first
    assert len(set(first)) == 5


def test_preprocessing_resizes_crops_and_normalises():
    image = Image.fromarray(PIXELS[0])
    expected = np.asarray(image.resize((12, 8), Image.Resampling.BICUBIC))[2:6, 4:8] / 255
    transform = pickle.loads(pickle.dumps(Preprocessing(4, 0.5, "bicubic", (0, 1, 2), (2, 2, 2)).transform()))
    assert_close(transform(image), [(expected - mean) / 2 for mean in (0, 1, 2)])


def test_preprocessing_a_long_strip_takes_little_memory():
    strip = flow.zeros(1, 2, 2000)
    strip[..., 990:1010] = 1
    flow.cpu.reset_peak_memory_stats()
    before = flow.cpu.memory_allocated()
    assert_close(Preprocessing(32, mean=(0,), std=(1,)).transform()(strip), np.ones((3, 32, 32)))
    assert flow.cpu.max_memory_allocated() - before < 4 << 20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: T.Resize(0), "Resize: size .* not 0"),
        (lambda: T.Resize((4, 4), max_size=9), "Resize: max_size"),
        (lambda: T.Resize(4, "cubic"), "Resize: .*'cubic'"),
        (lambda: T.Resize(4, "hamming")(flow.rand(1, 8, 8)), "resize: hamming"),
        (lambda: T.Resize(4)(PIXELS), "resize: .* not ndarray"),
        (lambda: T.Resize(4)(flow.rand(3, 0, 8)), r"resize: .*\[3, 0, 8\]"),
        (lambda: T.RandomCrop(9)(flow.rand(3, 8, 20)), r"RandomCrop: .*\(9, 9\) from \(8, 20\)"),
        (lambda: T.RandomCrop(9, (1, 2, 3)), "RandomCrop: padding"),
        (lambda: T.RandomCrop(9, padding_mode="wrap"), "RandomCrop: .*'wrap'"),
        (lambda: T.RandomResizedCrop(9, scale=(1, 0.5)), "RandomResizedCrop: scale"),
        (lambda: T.RandomHorizontalFlip(2), "RandomHorizontalFlip: .* not 2"),
        (lambda: T.Normalize(0, 1)(flow.tensor(PIXELS)), "normalize: .*uint8"),
        (lambda: T.Normalize([0] * 3, [1] * 3)(flow.rand(1, 2, 2)), r"normalize.*\[1, 2, 2\]"),
        (lambda: T.Normalize(0, 0)(flow.rand(1, 2, 2)), "normalize.*zero"),
        (lambda: T.Grayscale()(flow.rand(2, 2, 2)), r"rgb_to_grayscale: .*\[2, 2, 2\]"),
        (lambda: T.ToTensor()("cat.jpg"), "to_tensor: .* not str"),
        (lambda: T.ToPILImage()(flow.rand(5, 2, 2)), "to_pil_image: 5 channels"),
    ],
)
def test_errors_name_the_transform_and_the_values(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.parametrize("missing", [np.nan, np.inf])
def test_a_missing_pixel_spreads_only_to_its_neighbours(size, missing):
    depths = flow.ones(1, 16, 16)
    depths[0, 0, 0] = missing
    resized = T.Resize(size)(depths).numpy()
    np.testing.assert_array_equal(resized[0, 0, 0], missing)
    assert np.isfinite(resized[0, 3:]).all()
    assert np.isfinite(resized[0, :, 3:]).all()


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.int32, np.float32])
def test_masks_and_deep_images_are_reflected(dtype):
    pixels = (np.arange(9).reshape(3, 3) % 4 * 1000).astype(dtype)
    padded = T.RandomCrop(5, padding=1, padding_mode="reflect")(Image.fromarray(pixels))
    assert np.array_equal(padded, np.pad(pixels, 1, "reflect"))


def test_a_deep_grey_image_is_not_clipped():
    deep = Image.new("I;16", (1, 1), 30000)
    assert np.asarray(T.Grayscale()(deep)).tolist() == [[30000]]
    with pytest.raises(ValueError, match="only one channel"):
        T.Grayscale(3)(deep)
