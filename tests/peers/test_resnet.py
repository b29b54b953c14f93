from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import minitensor as flow  # noqa: E402
from examples import resnet50 as example  # noqa: E402
from minitensor.utils.data import DataLoader  # noqa: E402
from minitensor.vision import Preprocessing, load_image, models  # noqa: E402
from minitensor.vision.pretrained import load_pretrained  # noqa: E402
from minitensor.vision.tasks import open_task  # noqa: E402
from tests.peers.resnet import resnet50  # noqa: E402

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def to_torch(tensor):
    return torch.tensor(tensor.detach().numpy())


def twin_of(model):
    twin = resnet50(model.fc.out_features).to(to_torch(model.fc.bias).dtype)
    twin.load_state_dict({name: to_torch(value) for name, value in model.state_dict().items()})
    return twin


def relative_error(ours, theirs):
    """The largest difference, over the largest value."""
    ours, theirs = ours.detach().numpy(), theirs.detach().numpy()
    assert ours.shape == theirs.shape
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def test_a_training_step_matches():
    model = models.resnet50(num_classes=10).double()
    twin = twin_of(model)
    assert list(model.state_dict()) == list(twin.state_dict())
    images, labels = flow.randn(4, 3, 40, 36, dtype=flow.float64), flow.randint(10, (4,))

    def step(library, model, images, labels):
        loss = library.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        gradients = {f"{name}.grad": parameter.grad.clone() for name, parameter in model.named_parameters()}
        library.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4, nesterov=True).step()
        return {"loss": loss} | gradients | model.state_dict()

    ours, theirs = step(flow, model, images, labels), step(torch, twin, to_torch(images), to_torch(labels))
    for name in theirs:
        assert relative_error(ours[name], theirs[name]) < 1e-9, name


@pytest.mark.slow
@pytest.mark.parametrize("source", ["timm/resnet50.a1_in1k", "microsoft/resnet-50"])
def test_published_weights_give_the_same_logits_and_the_right_names(source):
    pytest.importorskip("huggingface_hub")
    portrait = load_image(pytest.importorskip("matplotlib.cbook").get_sample_data("grace_hopper.jpg", asfileobj=False))
    pretrained, model = load_pretrained(source), models.resnet50().eval()
    pretrained.load_into(model)
    transform = pretrained.preprocessing.transform()
    images = flow.stack([transform(portrait), transform(portrait.rotate(90)), flow.randn(3, 224, 224)])
    with flow.no_grad(), torch.no_grad():
        ours, theirs = model(images), twin_of(model).eval()(to_torch(images))
    error = max(map(relative_error, ours, theirs))
    print(f"{source}: relative error {error:.1e}")
    assert error < 1e-4
    assert pretrained.class_names()[ours[0].argmax()] == "military uniform"


def train_twin(twin, loader, optimizer):
    """One epoch of the example's recipe, with the settings of its optimizer and its schedule written for PyTorch."""
    settings = {name: optimizer.defaults[name] for name in ("lr", "momentum", "weight_decay", "nesterov")}
    optimizer, schedules = torch.optim.SGD(twin.parameters(), **settings), torch.optim.lr_scheduler
    warm_up = len(loader) // 10
    climb = schedules.LinearLR(optimizer, start_factor=0.1, total_iters=warm_up)
    fall = schedules.CosineAnnealingLR(optimizer, T_max=len(loader) - warm_up)
    schedule = schedules.SequentialLR(optimizer, [climb, fall], milestones=[warm_up])
    for images, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(to_torch(images)), to_torch(labels)).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def evaluate_twin(twin, loader):
    twin.eval()
    return float(np.mean(np.concatenate([twin(to_torch(x)).argmax(1).numpy() == y.numpy() for x, y in loader])))


@pytest.mark.slow
@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason=f"needs Debian's dataset-fashion-mnist in {FASHION_MNIST}")
def test_an_epoch_of_fashion_mnist_is_as_accurate():
    task = open_task(FASHION_MNIST)
    task.prepare(Preprocessing())
    train, test = DataLoader(task.train, 128, shuffle=True), DataLoader(task.held_out, 128)
    model = models.resnet50(num_classes=10, zero_init_residual=True)
    twin, before_shuffling = twin_of(model), flow.get_rng_state()

    optimizer, schedule = example.make_optimizer(model, example.SETTINGS["lr"], len(train))
    args = example.parse_arguments([])
    args.device = flow.device("cpu")
    step, logits_of = example.make_steps(args, model, schedule, flow.amp.GradScaler(enabled=False))
    assert len(list(example.train_epoch(step, train, args.device, desc="Fashion-MNIST"))) == len(train)
    model.eval()
    flow.set_rng_state(before_shuffling)
    train_twin(twin, train, optimizer)

    ours, theirs = example.evaluate(logits_of, test, args.device), evaluate_twin(twin, test)
    print(f"test accuracy after one epoch: minitensor {ours:.2%}, PyTorch {theirs:.2%}")
    assert theirs > 0.8
    assert abs(ours - theirs) <= 0.02
