"""timm, unmodified, with minitensor as both torch and torchvision."""

import numpy as np
import pytest

import minitensor as flow
from minitensor.vision import models
from tests.peers.aliased import fetch, needs, photograph, results_of
from tests.support import assert_close, assert_same
from tests.vision.files import write_image_folder

Image = pytest.importorskip("PIL.Image")
pytestmark = needs("timm")

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def by_pillow(path, size, crop):
    """timm's evaluation transform, for an image that is taller than it is wide."""
    with Image.open(path) as image:
        width = int(size / crop)
        height = width * image.height // image.width
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    top, left = round((height - size) / 2), round((width - size) / 2)
    return ((pixels[top : top + size, left : left + size] / 255 - MEAN) / STD).transpose(2, 0, 1).astype(np.float32)


def test_transforms_and_loaders(tmp_path):
    program = """
        import random, numpy as np, timm, torch
        from PIL import Image

        def augmented(seed, **options):
            random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
            return timm.data.create_transform(32, is_training=True, **options)(image).numpy()

        def epoch(**options):
            data = timm.data.create_dataset("", "images")
            loader = timm.data.create_loader(data, (3, 16, 16), 2, device=torch.device("cpu"), **options)
            return [np.concatenate(part) for part in zip(*[(x.numpy(), y.numpy()) for x, y in loader])]

        image = Image.open(sys.argv[1])
        recipes = [
            {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 1.0, "re_mode": "pixel", "interpolation": "random"},
            {"vflip": 0.5, "color_jitter": (0.4, 0.4, 0.4, 0.1), "grayscale_prob": 0.5, "gaussian_blur_prob": 1.0},
            {"train_crop_mode": "rkrr", "color_jitter_prob": 0.8},
        ]
        results = {
            "evaluated": timm.data.create_transform(64, crop_pct=0.9, interpolation="bicubic")(image).numpy(),
            "augmented": [[augmented(seed, **recipe) for seed in (1, 1, 2)] for recipe in recipes],
            "plain": epoch(use_prefetcher=False, num_workers=0),
            "prefetched": epoch(num_workers=2),
            "training": epoch(is_training=True, re_prob=0.5, num_workers=1, use_multi_epochs_loader=True),
        }
    """
    write_image_folder(tmp_path / "images", {"a": 2, "b": 4})
    results = results_of(program, tmp_path, photograph())
    assert_close(results["evaluated"], by_pillow(photograph(), 64, 0.9))
    for first, again, other in results["augmented"]:
        assert first.shape == (3, 32, 32) and np.isfinite(first).all()
        assert first.tobytes() == again.tobytes() != other.tobytes()
    assert_close(results["prefetched"][0], results["plain"][0])
    assert_same(results["prefetched"][1], [0, 0, 1, 1, 1, 1])
    assert_same(np.sort(results["training"][1]), [0, 0, 1, 1, 1, 1])


@pytest.mark.slow
def test_a_pretrained_model_classifies_and_is_fine_tuned(tmp_path):
    program = """
        import timm, timm.loss, timm.optim, timm.utils, torch
        from PIL import Image

        torch.manual_seed(0)
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        image = transform(Image.open(sys.argv[1]))
        with torch.no_grad():
            results = {"logits": model(image[None]).numpy()}

        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2, drop_path_rate=0.05)
        optimizer, average = timm.optim.create_optimizer_v2(model, "adamw", 1e-3), timm.utils.ModelEmaV3(model)
        mix, small = timm.data.Mixup(0.1, 1.0, num_classes=2), image[:, ::4, ::4]
        for step in range(12):
            images, shares = mix(torch.stack([small, small, -small, -small]), torch.tensor([0, 0, 1, 1]))
            timm.loss.SoftTargetCrossEntropy()(model(images), shares).backward()
            optimizer.step(), optimizer.zero_grad(), average.update(model, step)
        results["learnt"] = model(torch.stack([small, -small])).argmax(1).tolist()
    """
    fetch("timm/resnet18.a1_in1k")
    results = results_of(program, tmp_path, photograph())
    expected = models.resnet18(weights="A1_IN1K").eval()(flow.tensor(by_pillow(photograph(), 224, 0.95))[None])
    assert_close(results["logits"], expected, atol=1e-4)
    assert 652 in np.argsort(-results["logits"][0])[:5]  # ImageNet's "military uniform"
    assert results["learnt"] == [0, 1]
