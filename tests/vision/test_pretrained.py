import json

import pytest

import minitensor as flow
from minitensor.vision import Preprocessing, models, pretrained
from minitensor.vision.pretrained import load_pretrained
from tests.support import assert_same

HEAD = {"fc.weight": flow.zeros(2, 4)}


def small_resnet(classes):
    return models.ResNet(models.BasicBlock, (1, 1, 1, 1), classes)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands in for the Hugging Face Hub."""

    def download(repository, filename):
        return str((tmp_path / repository / filename).resolve(strict=True))

    def publish(repository, weights, **documents):
        (tmp_path / repository).mkdir(parents=True)
        flow.save(weights, tmp_path / repository / "model.safetensors")
        for name, document in documents.items():
            (tmp_path / repository / f"{name}.json").write_text(json.dumps(document))

    monkeypatch.setattr(pretrained, "_download", download)
    return publish


def test_a_state_dict_loads_with_or_without_its_head(tmp_path):
    trained, same, other = small_resnet(2), small_resnet(2), small_resnet(3)
    flow.save(trained.state_dict(), tmp_path / "weights")
    loaded, own_head = load_pretrained(tmp_path / "weights"), other.fc.weight.clone()
    assert (loaded.class_names(), loaded.preprocessing) == (["0", "1"], Preprocessing())
    assert loaded.head_fits(["a", "b"]) and not loaded.head_fits(["a", "b", "c"])
    loaded.load_into(same)
    loaded.load_into(other, head=False)
    assert_same(same.fc.weight, trained.fc.weight)
    assert_same(other.fc.weight, own_head)
    assert_same(other.conv1.weight, trained.conv1.weight)
    with pytest.raises(ValueError, match="weights are for another model"):
        loaded.load_into(other)


def test_a_saved_model_keeps_its_names_and_preprocessing(tmp_path):
    flow.save({"model": HEAD, "classes": ["a", "b"], "preprocessing": {"size": 9}}, tmp_path / "model")
    loaded = load_pretrained(tmp_path / "model")
    assert (loaded.class_names(), loaded.preprocessing) == (["a", "b"], Preprocessing(size=9))
    assert loaded.head_fits(["a", "b"]) and not loaded.head_fits(["b", "a"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "neither a state dict"),
        ({"module.fc.weight": HEAD["fc.weight"]}, "module.fc.weight"),
        ({"model": HEAD, "classes": ["a"]}, "names 1 classes"),
        ({"model": HEAD, "preprocessing": {"colour": 1}}, "colour"),
    ],
)
def test_other_contents_are_refused_by_name(tmp_path, content, message):
    flow.save(content, tmp_path / "odd")
    with pytest.raises(ValueError, match=f"odd.*{message}"):
        load_pretrained(tmp_path / "odd")


def test_a_missing_file_is_not_taken_for_a_hub_name(hub):
    with pytest.raises(FileNotFoundError, match=r"'runs/best\.safetensors'"):
        load_pretrained("runs/best.safetensors")


def test_a_timm_repository(hub):
    settings = {"input_size": [3, 160, 160], "crop_pct": 0.95, "interpolation": "bicubic", "mean": [0], "std": [1]}
    hub("timm/net", {"fc.weight": flow.zeros(1000, 4)}, config={"pretrained_cfg": settings})
    loaded = load_pretrained("timm/net")
    assert loaded.preprocessing == Preprocessing(160, 0.95, "bicubic", (0,), (1,))
    with pytest.warns(UserWarning, match="numbered"):
        assert loaded.class_names()[10] == "10"
    hub("microsoft/resnet-50", {}, config={"id2label": {label: f"n{label}" for label in reversed(range(1000))}})
    assert loaded.class_names()[10] == "n10"


def test_weights_name_their_categories(hub):
    hub("microsoft/resnet-50", {}, config={"id2label": {0: "tench, Tinca tinca", 1: "goldfish"}})
    assert models.ResNet18_Weights.DEFAULT.meta["categories"] == ["tench", "goldfish"]


def test_models_and_weights_by_name():
    assert models.list_models(include="resnet1*", exclude=["*2"]) == ["resnet101", "resnet18"]
    assert models.get_model("ResNet18", num_classes=3).fc.out_features == 3
    assert models.get_model_weights("resnet34") is models.get_model_weights(models.resnet34) is models.ResNet34_Weights
    assert models.get_weight("ResNet50_Weights.DEFAULT") is models.ResNet50_Weights.IMAGENET1K_V2
    with pytest.raises(ValueError, match="no model 'vgg16', only resnet18"):
        models.get_model("vgg16")
    with pytest.raises(ValueError, match="names none of"):
        models.get_weight("ResNet18_Weights.IMAGENET1K_V2")


def test_a_transformers_repository(hub):
    names = {
        "resnet.embedder.embedder.convolution.weight": "conv1.weight",
        "resnet.embedder.embedder.normalization.bias": "bn1.bias",
        "resnet.encoder.stages.2.layers.5.layer.0.convolution.weight": "layer3.5.conv1.weight",
        "resnet.encoder.stages.0.layers.1.layer.2.normalization.running_var": "layer1.1.bn3.running_var",
        "resnet.encoder.stages.3.layers.0.shortcut.convolution.weight": "layer4.0.downsample.0.weight",
        "resnet.encoder.stages.3.layers.0.shortcut.normalization.bias": "layer4.0.downsample.1.bias",
        "classifier.1.weight": "fc.weight",
    }
    settings = {"size": 224, "crop_pct": 0.875, "resample": 3, "image_mean": [0], "image_std": [1]}
    weights = {name: flow.zeros(2, 4) for name in names}
    hub("maker/net", weights, config={"id2label": {0: "a", 1: "b"}}, preprocessor_config=settings)
    loaded = load_pretrained("maker/net")
    assert set(loaded.weights) == set(names.values())
    assert (loaded.classes, loaded.preprocessing) == (["a", "b"], Preprocessing(224, 0.875, "bicubic", (0,), (1,)))


def test_a_model_takes_the_weights_that_its_name_stands_for(hub):
    config = {"input_size": [3, 9, 9], "crop_pct": 1.0, "interpolation": "bicubic", "mean": [0] * 3, "std": [1] * 3}
    trained = models.resnet18(num_classes=2)
    hub("timm/resnet18.tv_in1k", trained.state_dict(), config={"pretrained_cfg": config})
    for options in ({"weights": models.ResNet18_Weights.DEFAULT}, {"weights": "IMAGENET1K_V1"}, {"pretrained": True}):
        assert_same(models.resnet18(**options).fc.weight, trained.fc.weight)
    with pytest.raises(ValueError, match="has 2 classes, not 5"):
        models.resnet18(weights="DEFAULT", num_classes=5)
    with pytest.raises(ValueError, match="no weights IMAGENET1K_V2, only IMAGENET1K_V1"):
        models.resnet18(weights="IMAGENET1K_V2")
    with pytest.raises(TypeError, match="expected one of ResNet18_Weights"):
        models.resnet18(weights=models.ResNet50_Weights.DEFAULT)


@pytest.mark.parametrize(("name", "resized"), [("IMAGENET1K_V1", 256), ("DEFAULT", 232), ("A1_IN1K", 235)])
def test_weights_know_their_preprocessing(name, resized):
    assert f"Resize(size={resized}," in repr(models.ResNet50_Weights[name].transforms())


@pytest.mark.slow
def test_timms_resnet18_comes_from_the_hub():
    try:
        model = models.resnet18(weights="A1_IN1K")
    except OSError as error:
        pytest.skip(str(error))
    assert model.bn1.num_batches_tracked.item() > 0
