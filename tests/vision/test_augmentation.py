import collections
import colorsys
import pickle

import numpy as np
import pytest

import minitensor as flow
from minitensor.vision import transforms as T

Image = pytest.importorskip("PIL.Image")

PIXELS = np.random.default_rng(0).integers(20, 236, (3, 24, 32), np.uint8)
LUMA = np.tensordot([0.299, 0.587, 0.114], PIXELS, 1)
FORMS = {
    "pillow": lambda: Image.fromarray(PIXELS.transpose(1, 2, 0)),
    "bytes": lambda: flow.tensor(PIXELS),
    "floats": lambda: flow.tensor(PIXELS) / 255,
}


def levels(image):
    """Any form of image as floats [C, H, W] from 0 to 255."""
    return T.ToTensor()(image).numpy().astype(np.float64) * 255


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("factor", [0.0, 0.6, 1.7])
@pytest.mark.parametrize(("name", "plain"), [("brightness", 0), ("contrast", LUMA.mean()), ("saturation", LUMA)])
def test_jitter_blends_with_the_plain_image(form, factor, name, plain):
    image = FORMS[form]()
    result = T.ColorJitter(**{name: (factor, factor)})(image)
    expected = (PIXELS * factor + plain * (1 - factor)).clip(0, 255)
    assert type(result) is type(image)
    # Bytes are cut to whole levels twice: in the plain image and in the blend.
    assert abs(levels(result) - expected).max() < (0.05 if form == "floats" else 2)


@pytest.mark.parametrize(("turn", "steps"), [(-0.5, 129), (-0.1, 231), (0.25, 63)])
def test_the_hue_of_a_pillow_image_is_a_byte_that_wraps(turn, steps):
    image = FORMS["pillow"]()
    hsv = np.asarray(image.convert("HSV")) + np.uint8([steps, 0, 0])
    assert T.ColorJitter(hue=(turn, turn))(image) == Image.frombytes("HSV", image.size, hsv.tobytes()).convert("RGB")


@pytest.mark.parametrize(("form", "error"), [("floats", 0.01), ("bytes", 0.51)])
@pytest.mark.parametrize("turn", [-0.5, -0.1, 0.25])
def test_jitter_turns_the_hue(form, error, turn):
    def turned(pixel):
        hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb((hue + turn) % 1, saturation, value)

    expected = np.apply_along_axis(turned, 0, PIXELS.astype(np.float64))
    assert abs(levels(T.ColorJitter(hue=(turn, turn))(FORMS[form]())) - expected).max() < error


def test_grey_has_no_hue_to_turn():
    grey = flow.full((3, 2, 2), 0.25)
    assert flow.equal(T.ColorJitter(hue=0.5)(grey), grey)


def test_jitter_draws_across_its_range():
    flow.manual_seed(0)
    factors = [2 * T.ColorJitter(brightness=0.4)(flow.full((1, 1, 1), 0.5)).item() for _ in range(100)]
    assert 0.6 <= min(factors) < 0.65 and 1.35 < max(factors) <= 1.4


def test_rand_augment_has_fourteen_edits_in_both_directions():
    flow.manual_seed(0)
    augment, image = T.RandAugment(num_ops=1, magnitude=20), FORMS["pillow"]()
    results = {augment(image).tobytes() for _ in range(400)}
    assert image.tobytes() in results
    assert len(results) == 9 * 2 + 5  # five of the edits have no direction


@pytest.mark.slow
@pytest.mark.parametrize("policy", [T.RandAugment(1, fill=(9, 99, 199)), T.TrivialAugmentWide()])
def test_a_policy_edits_a_batch_of_bytes_as_it_does_a_pillow_image(policy):
    """Pillow rounds its blends in another way, and may take the other pixel where two are as near."""
    for seed in range(40):
        flow.manual_seed(seed)
        expected = T.PILToTensor()(policy(FORMS["pillow"]())).numpy().astype(int)
        flow.manual_seed(seed)
        first, second = policy(flow.tensor(PIXELS).expand(2, -1, -1, -1))
        assert flow.equal(first, second)
        assert (abs(first.numpy() - expected) <= 2).mean() > 0.95


def test_auto_augment_draws_from_its_policy():
    flow.manual_seed(0)
    image, names = FORMS["pillow"](), {}
    for policy in T.AutoAugmentPolicy:
        augment = T.AutoAugment(policy)
        names[policy.name] = collections.Counter(
            name for _ in range(300) for name, _ in augment.make_params([])["edits"]
        )
        assert len({augment(image).tobytes() for _ in range(30)}) > 10
    assert names["SVHN"]["Invert"] > 5 * names["CIFAR10"]["Invert"] > 0
    assert names["IMAGENET"].most_common(1)[0][0] == "Equalize"


@pytest.mark.parametrize("inplace", [False, True])
def test_erasing_fills_one_box_of_the_given_shape(inplace):
    image = flow.zeros(3, 40, 40)
    result = T.RandomErasing(p=1, scale=(0.125, 0.125), ratio=(2, 2), value=(1, 2, 3), inplace=inplace)(image)
    erased = result[0] == 1
    assert (erased.any(1).sum(), erased.any(0).sum()) == (20, 10)
    assert result.sum((1, 2)).tolist() == [200, 400, 600]
    assert (result is image) == inplace == bool(image.any())


def test_erasing_with_noise():
    flow.manual_seed(0)
    result = T.RandomErasing(p=1, scale=(0.25, 0.25), ratio=(1, 1), value="random")(flow.zeros(3, 40, 40))
    noise = result[result != 0]
    assert len(noise) == 3 * 20 * 20 and 0.9 < noise.std() < 1.1


def test_erasing_leaves_an_image_that_no_box_fits():
    assert T.RandomErasing(p=1, scale=(1, 1))(flow.ones(1, 4, 4)).all()


@pytest.mark.parametrize("transform", [T.RandomErasing(p=0.25), T.RandomApply([flow.zeros_like], p=0.25)])
def test_the_probability_holds(transform):
    flow.manual_seed(0)
    assert 75 < sum(not transform(flow.ones(1, 16, 16)).all() for _ in range(400)) < 125


def test_a_recipe_pickles_and_repeats_with_its_seed():
    steps = [T.RandomResizedCrop(16), T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandAugment(), T.ToTensor()]
    recipe = T.Compose([*steps, T.RandomErasing(p=1, value="random")])

    def draw(transform, seed):
        flow.manual_seed(seed)
        return transform(FORMS["pillow"]())

    assert flow.equal(draw(recipe, 1), draw(pickle.loads(pickle.dumps(recipe)), 1))
    assert not flow.equal(draw(recipe, 1), draw(recipe, 2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: T.ColorJitter(brightness=-1), "brightness must give"),
        (lambda: T.ColorJitter(contrast=float("nan")), "contrast must give"),
        (lambda: T.ColorJitter(hue=0.6), "hue must give"),
        (lambda: T.ColorJitter(0.1)(flow.ones(2, 4, 4)), "1 or 3"),
        (lambda: T.ColorJitter(0.1)(Image.new("P", (4, 4))), "not P"),
        (lambda: T.RandAugment(magnitude=31), "one of them"),
        (lambda: T.RandAugment(interpolation="lanczos"), "only for resizing"),
        (lambda: T.RandAugment()(Image.new("RGBA", (4, 4))), "not RGBA"),
        (lambda: T.RandomErasing(p=2), "between 0 and 1"),
        (lambda: T.RandomErasing(value="noise"), "'random'"),
        (lambda: T.RandomErasing(value=(1, 2))(flow.ones(3, 4, 4)), "does not fit"),
        (lambda: T.RandomErasing()(Image.new("L", (4, 4))), "[Tt]ensor"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
