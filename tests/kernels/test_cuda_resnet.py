"""A whole training step on CUDA, and the kernels that it launches at full size."""

import copy
import itertools

import pytest

import minitensor as flow
from benchmarks.test_convolution import SHAPES
from minitensor.cuda import build
from minitensor.vision import models
from minitensor_kernels.cuda import inspection, toolchain
from tests.ops.table.fused_products import conv2d_fused, conv2d_input_grad_fused, conv2d_statistics, linear_fused
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("cuda")


def well_conditioned_resnet50():
    """One ReLU that rounding tips over changes every gradient before it, so half the channels are well above zero and
    the others well below. Weak residual branches keep the rounding itself from growing layer by layer."""
    model = models.resnet50(num_classes=10)
    with flow.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, flow.nn.BatchNorm2d):
                module.weight.fill_(0.05 if name.endswith("bn3") else 0.2)
                module.bias.copy_(module.weight * (flow.arange(len(module.bias)) % 2 * 10 - 5))
    return model


def step(model, images, labels, device, half):
    """The loss, and what one update adds to the parameters and to the running statistics."""
    before, model = model.state_dict(), copy.deepcopy(model).to(device)
    optimizer = flow.optim.SGD(model.parameters(), lr=10)
    with flow.autocast(device, dtype=half, enabled=half is not None):
        loss = flow.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
    loss.backward()
    optimizer.step()
    return loss.item(), {name: value.cpu().double() - before[name] for name, value in model.state_dict().items()}


def relative_errors(actual, expected):
    """For each layer with all its tensors together, since the gradient of some biases is zero but for rounding."""
    layers = {name.rpartition(".")[0] for name in expected}
    errors = {}
    for layer in layers:
        names = [name for name in expected if name.startswith(f"{layer}.") and "num_batches" not in name]
        error = sum((actual[name] - expected[name]).square().sum() for name in names)
        errors[layer] = (error / sum(expected[name].square().sum() for name in names)).sqrt().item()
    return errors


@pytest.mark.slow
@pytest.mark.parametrize(("half", "tolerance"), [(None, 1e-4), (flow.float16, 5e-2)], ids=["float32", "autocast"])
def test_a_resnet50_step_matches_the_cpu(half, tolerance, monkeypatch):
    monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", False)
    model, batch = well_conditioned_resnet50(), (flow.randn(4, 3, 33, 33), flow.randint(10, (4,)))
    (expected_loss, expected), (loss, actual) = (step(model, *batch, device, half) for device in ("cpu", "cuda"))
    assert loss == pytest.approx(expected_loss, rel=tolerance / 50)
    errors = relative_errors(actual, expected)
    print(f"largest relative error of a layer's update: {max(errors.values()):.1e}")
    assert {layer: error for layer, error in errors.items() if not error < tolerance} == {}


def flaws_of(kernels, architecture):
    flaws = {kernel: inspection.flaws(toolchain.binary_of(kernel, architecture)) for kernel in kernels}
    return {kernel: found for kernel, found in flaws.items() if found}


@pytest.mark.slow  # the quick tests hold a Graph's kernels to the same
@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_hot_kernels_have_no_spills_no_stack_no_float64_and_no_long_division(architecture):
    kernels = build.hot_kernels(architecture)
    assert {kernel.family for kernel in kernels} >= {"cuda.gemm", "cuda.pointwise", "cuda.reduction", "cuda.pooling"}
    assert flaws_of(kernels, architecture) == {}


def fused_cases():
    """Each kernel takes seconds to compile, so the quick case has one layer, which takes the largest tile."""
    yield pytest.param(90, flow.float16, [(56, 64, 256, 1, 1)], id="quick")
    for architecture, dtype in itertools.product((75, 80, 90), (flow.float32, flow.float16, flow.bfloat16)):
        yield pytest.param(architecture, dtype, SHAPES, id=f"{architecture}-{dtype.name}", marks=pytest.mark.slow)


@pytest.mark.parametrize(("architecture", "dtype", "shapes"), [*fused_cases()])
def test_fused_products_keep_to_the_same_limits(architecture, dtype, shapes, emulate):
    def empty(*shape):
        return flow.empty(shape, dtype=dtype, device="cuda")

    emulate(capability=divmod(architecture, 10), run_kernels=False, pooling=True)
    for side, channels, filters, size, stride in shapes:
        x, weight = empty(64, channels, side, side), empty(filters, channels, size, size)
        how = {"stride": (stride, stride), "padding": (size // 2, size // 2)}
        y, _, _ = conv2d_statistics(x, weight, **how)
        # A block's residual is added in its last convolution, and the gradients meet in the first ones.
        conv2d_fused(x, weight, empty(filters), y if size == 1 and filters > channels else None, relu=True, **how)
        if size == 1:
            conv2d_input_grad_fused(y, weight, x, **how)
    linear_fused(empty(64, 2048), empty(1000, 2048), empty(1000), empty(64, 1000), relu=True)
    kernels = build.loaded_kernels()
    is_on_wgmma = architecture == 90 and dtype is not flow.float32
    marks = ("each row", "table") if is_on_wgmma else ("residual", "moments")
    assert all(any(mark in repr(kernel) for kernel in kernels) for mark in marks)
    assert flaws_of(kernels, architecture) == {}


def test_the_build_command_compiles_what_another_architecture_has_cached(tmp_path):
    code = """
        import minitensor as flow
        from minitensor.cuda import build
        from minitensor.vm.runtime import using_driver
        from minitensor_kernels.cuda import toolchain
        from minitensor_kernels.cuda.emulator import EmulatedDriver

        def run(capability):
            with using_driver(EmulatedDriver(capability=capability, run_kernels=False)):
                flow.ones(3, device="cuda").exp()

        run((9, 0))
        build.main(["sm_80", "--batch"])
        toolchain.binary_of.cache_clear()
        toolchain._to_ptx = None  # from here on, compiling is an error
        run((8, 0))
    """
    assert run_python(code, env={"MINITENSOR_CACHE": tmp_path}) == f"2 kernels for sm_80 are in {tmp_path}\n"


def test_the_flaws_are_found_where_they_exist(emulate):
    emulate(run_kernels=False)
    x = flow.ones(5, dtype=flow.float64, device="cuda")
    x.sin(), x.long() // x.long()
    found = {flaw for kernel in build.loaded_kernels() for flaw in inspection.flaws(toolchain.binary_of(kernel, 90))}
    assert found >= {"float64", "64-bit division", "stack"}
