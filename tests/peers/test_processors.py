"""transformers' image processors and pipelines, unmodified, with minitensor as both torch and torchvision."""

import numpy as np
import pytest

from tests.peers.aliased import fetch, needs, photograph, results_of

pytestmark = [needs("transformers", "PIL"), pytest.mark.slow]


def test_processors_agree_with_their_pillow_versions(tmp_path):
    program = """
        import transformers
        from PIL import Image
        from transformers.image_utils import load_image_as_tensor

        photo = Image.open(sys.argv[1])
        images = [photo.resize((90, 120)), photo.resize((150, 100))]
        results = {}
        for name in "ViT CLIP ConvNext Detr Siglip2 Qwen2VL Chameleon Donut".split():
            kinds = [getattr(transformers, f"{name}ImageProcessor{ending}") for ending in ("", "Pil")]
            assert [kind().backend for kind in kinds] == ["torchvision", "pil"]
            results[name] = [kind()(images, return_tensors="pt").pixel_values.numpy() for kind in kinds]
        decoded = load_image_as_tensor(sys.argv[1])
        results["decoded"] = [transformers.ViTImageProcessor()(x).pixel_values[0].numpy() for x in (decoded, photo)]
    """
    for name, (ours, pillows) in results_of(program, tmp_path, photograph()).items():
        level = np.ptp(pillows) / 255  # PyTorch resizes bytes with shorter weights than Pillow does
        assert ours.shape == pillows.shape, name
        assert abs(ours - pillows).max() < 2.5 * level and abs(ours - pillows).mean() < 0.1 * level, name


def pipeline(task, repository, folder):
    fetch(repository)
    program = "import transformers\nresults = transformers.pipeline(*sys.argv[1:3], device='cpu')(sys.argv[3])"
    return results_of(program, folder, task, repository, photograph())


# The figures are those of PyTorch 2.13 with torchvision 0.28.


def test_image_classification(tmp_path):
    best = pipeline("image-classification", "google/vit-base-patch16-224", tmp_path)[0]
    assert best == {"label": "military uniform", "score": pytest.approx(0.8870, abs=1e-3)}


@needs("timm")
def test_object_detection(tmp_path):
    found = pipeline("object-detection", "facebook/detr-resnet-50", tmp_path)
    assert [x["label"] for x in found] == ["person", "tie"]
    assert [x["score"] for x in found] == pytest.approx([0.9992, 0.9115], abs=1e-3)
    assert abs(np.subtract([[*x["box"].values()] for x in found], [[0, 41, 511, 598], [225, 445, 286, 531]])).max() <= 1
