import copy
import pickle
import weakref

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.nn import functional as F
from minitensor.nn.utils import dequantize_, quantize_
from tests.support import assert_close, assert_same, bits, budgeted


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


widths = pytest.mark.parametrize("width", [4, slow(8)])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(21, 70), nn.Linear(70, 70), nn.Linear(70, 21, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.table(tokens)
        return self.head(x + self.inner(x))


TOKENS = [[3, 20, 0], [7, 7, 16]]


def floats_of(layer):
    return dequantize_(copy.deepcopy(layer).cpu(), flow.float32).weight.double().numpy()


def by_the_format(data, outputs, depth):
    """The weight, as the docs say to read it."""
    words, width = data.numpy().view("<u4")[..., 0].astype("int64"), data.shape[2] // 2
    header, output, k = words[:, :, 0], np.arange(outputs)[:, None], np.arange(depth)
    fields = header[output // 16, k // 64, output % 16]
    steps, zero = (fields >> (k // 32 % 2 * 12 + shift) & 63 for shift in (0, 6))
    word = words[output // 16, k // 64, 1 + k % 64 * width // 32, output % 16]
    return steps * 2.0 ** ((fields >> 24) - 127) * ((word >> k * width % 32) % 2**width - zero * 2**width / 64)


def test_the_format():
    for width in (4, 8):
        layer = quantize_(nn.Linear(150, 37), width)
        assert (layer.weight.shape, layer.weight.dtype) == ((3, 3, 1 + 2 * width, 16, 4), flow.int8)
        assert_same(floats_of(layer), by_the_format(layer.weight, 37, 150))


@pytest.mark.parametrize("size", [1, 1e-30, 1e30])
@pytest.mark.parametrize(("width", "most"), [(4, 0.073), (8, 0.005)])
def test_the_error_of_normal_weights(width, most, size):
    """Rounding to a grid from each group's least to its greatest gives 0.078 at 4 bits."""
    layer = nn.Linear(576, 64)
    weight = nn.init.normal_(layer.weight, std=size).detach().double().numpy()
    assert (floats_of(quantize_(layer, width)) - weight).std() < most * size


@widths
def test_zeros_stay_zeros_and_an_outlier_spoils_only_its_block(width):
    layer = nn.Linear(192, 3).requires_grad_(False)
    layer.weight[0], layer.weight[1, 5] = 0, 1e4
    weight = layer.weight.double().numpy()
    error = np.abs(floats_of(quantize_(layer, width)) - weight)
    assert not error[0].any() and error[1, 5] < 1e4 / 2**width and error[1:, 64:].max() < 0.2 / 2**width


def check_product(layer, x):
    """The CPU rounds each input to within 2**-15 of the largest in its group."""
    weight, inputs, bias = floats_of(layer), x.detach().cpu().double().numpy(), layer.bias.detach().cpu().double()
    y, eps = layer(x.requires_grad_()), flow.finfo(x.dtype).eps
    assert y.dtype is x.dtype
    assert_close(y.detach().cpu().double(), inputs @ weight.T + bias.numpy(), eps, max(2 * eps, 2**-12))
    dx, dbias = flow.autograd.grad(y, [x, layer.bias], seed := flow.randn(y.shape).to(x))
    seed = seed.cpu().double().numpy()
    for actual, expected in (dx, seed @ weight), (dbias, seed.sum(0)):
        assert_close(actual.cpu().double(), expected, 0, max(eps, 2e-6) * np.abs(expected).max())


@widths
@pytest.mark.parametrize("dtype", [flow.float32, *map(slow, [flow.bfloat16, flow.float16, flow.float64])], ids=str)
def test_products_on_the_cpu(width, dtype):
    for rows, depth, outputs in [(1, 1, 1), (1, 576, 49), (2, 33, 16), (7, 150, 37), (301, 1100, 530)]:
        check_product(quantize_(nn.Linear(depth, outputs, dtype=dtype), width), flow.randn(rows, depth).to(dtype))


@pytest.mark.parametrize(
    ("size", "width", "dtype"),
    [
        ((1, 70, 21), 4, flow.float32),
        slow((3, 2208, 45), 8, flow.float32),
        slow((8, 576, 17), 4, flow.bfloat16),
        slow((2, 75, 33), 8, flow.float16),
        slow((9, 700, 210), 4, flow.float16),
    ],
    ids=str,
)
def test_products_on_a_gpu(size, width, dtype, cuda):
    rows, depth, outputs = size
    layer = quantize_(nn.Linear(depth, outputs, dtype=dtype), width).cuda()
    check_product(layer, flow.randn(rows, depth).to("cuda", dtype))


@pytest.mark.slow
@pytest.mark.parametrize("width", [4, 8])
def test_both_devices_choose_the_same_codes(width, cuda):
    layer = nn.Linear(70, 21)
    assert bits([quantize_(copy.deepcopy(layer).cuda(), width).weight]) == bits([quantize_(layer, width).weight])


def test_neither_the_threads_nor_the_other_rows_change_a_bit(threads):
    layer, x, results = nn.Linear(700, 1000).requires_grad_(False), flow.randn(30, 700), []
    for count in (1, 2, 5):
        flow.set_num_threads(count)
        quantized = quantize_(copy.deepcopy(layer), 4)
        results += bits([quantized.weight, quantized(x)]), bits([quantized.weight, flow.stack([*map(quantized, x)])])
    assert results == [results[0]] * 6


def test_inputs_of_any_size_and_those_that_are_not_finite():
    layer, x = quantize_(nn.Linear(70, 21, bias=False), 4), flow.randn(70)
    for size in (2.0**-60, 2.0**100):
        assert_same(layer(x * size), layer(x) * size)
    x = flow.stack([x, x, x, x * 0])
    x[0, 69], x[1, 0] = float("inf"), float("nan")
    y = layer(x)
    assert y[:2].isnan().all() and y[2].isfinite().all() and not y[3].any()


@pytest.mark.slow
def test_a_product_never_holds_the_whole_weight():
    layer, x = quantize_(nn.Linear(1024, 2048), 4), flow.randn(16, 1024, requires_grad=True)
    flow.cpu.reset_peak_memory_stats()
    before = flow.cpu.memory_allocated()
    layer(x).sum().backward()
    assert flow.cpu.max_memory_allocated() - before < 1024 * 2048 * 4 / 3


def test_each_weight_is_freed_before_the_next_is_quantised():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
    first = weakref.ref(model[0].weight)
    flow.cpu.reset_peak_memory_stats()
    before = flow.cpu.memory_allocated()
    assert quantize_(model, 4) is model
    assert first() is None and flow.cpu.max_memory_allocated() - before < 512 * 512


def test_a_tied_weight_stays_tied_and_takes_8_bits():
    model, tokens = Tied(), flow.tensor(TOKENS)
    expected = model(tokens)
    quantize_(model, 4)
    assert model.head.weight is model.table.weight and isinstance(model.table, nn.Embedding)
    assert [repr(layer).split()[-1] for layer in model.children()] == ["bits=8)", "bits=4)", "bits=8)"]
    assert (model(tokens) - expected).std() < 0.05 * expected.std()
    with pytest.raises(IndexError, match="index 21 is out of bounds for 21"):
        model(flow.tensor([21]))  # which is within the last tile
    quantized = model(tokens)
    assert dequantize_(model).head.weight is model.table.weight and type(model.table) is nn.Embedding
    assert_close(model(tokens), quantized, 1e-3, 5e-3)


def test_what_is_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return F.linear(x, 2 * self.weight)

    model = nn.ModuleDict({"a": Tied(), "b": Tied(), "own": Doubled(4, 4), "attention": nn.MultiheadAttention(4, 1)})
    model.update({"normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "table": nn.Embedding(4, 4)})
    model.update({"lent": nn.Linear(4, 4), "early": quantize_(nn.Linear(4, 4), 8)})
    model.borrowed, early = model.lent.weight, model.early.weight
    quantize_(model, 4, exclude=["a.head", "b"])
    assert [name for name, x in model.named_parameters() if x.dtype is flow.int8] == ["a.inner.weight", "early.weight"]
    assert model.early.weight is early


def test_calibration_spares_the_weights_of_large_inputs():
    layer, sizes = nn.Linear(256, 64), flow.where(flow.arange(256) % 32 == 5, 30.0, 1.0)
    x, plain, calibrated = flow.randn(64, 256) * sizes, copy.deepcopy(layer), copy.deepcopy(layer)
    quantize_(plain, 4)
    quantize_(calibrated, 4, calibrate=lambda: calibrated(input=flow.randn(8, 256) * sizes))
    assert (calibrated(x) - layer(x)).std() < 0.5 * (plain(x) - layer(x)).std()
    assert not calibrated._forward_pre_hooks


@pytest.mark.parametrize("name", ["state.pt", "state.safetensors"])
def test_a_state_dict_loads_into_a_model_that_never_had_floats(name, tmp_path):
    model, tokens = quantize_(Tied(), 4), flow.tensor(TOKENS)
    flow.save(model.state_dict(), tmp_path / name)
    with flow.device("meta"):
        other = quantize_(Tied(), 4)
    assert other(tokens.to("meta")).shape == (2, 3, 21)
    other.load_state_dict(flow.load(tmp_path / name), assign=True)
    assert other.head.weight is other.table.weight and bits([other.cpu()(tokens)]) == bits([model(tokens)])
    with pytest.raises(RuntimeError, match=r'size mismatch for "inner\.weight".*to 4 bits.*to 8 bits'):
        quantize_(Tied(), 8).load_state_dict(model.state_dict())


@pytest.mark.slow
def test_copies_and_casts_keep_the_codes():
    model, tokens = quantize_(Tied(), 4), flow.tensor(TOKENS)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double().float()):
        assert other.head.weight is other.table.weight and bits([other(tokens)]) == bits([model(tokens)])
    assert copy.deepcopy(model).to("meta", flow.bfloat16)(tokens.to("meta")).dtype is flow.bfloat16


@pytest.mark.slow
def test_a_graph_autocast_and_vmap(plain):
    model, tokens = quantize_(Tied(), 4).to(plain), flow.tensor(TOKENS, device=plain)
    expected = model(tokens)
    assert bits([nn.Graph.trace(model)(tokens), flow.vmap(model)(tokens)]) == bits([expected] * 2)
    with flow.autocast(plain.type, flow.bfloat16):
        lower = model(tokens)
    assert lower.dtype is flow.bfloat16
    assert_close(lower.float(), expected, 0.02, 0.5)


def test_a_budget_below_the_weights_changes_no_bit(no_budget):
    def trained():
        flow.manual_seed(0)
        model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(24))), flow.randn(5, 256, requires_grad=True)
        (y := quantize_(model, 4, calibrate=lambda: model(x))(x)).square().sum().backward()
        return bits([y, x.grad, model[0].bias.grad])

    expected = trained()
    with budgeted("800KB"):
        assert trained() == expected


def test_bad_calls_change_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for arguments, error, message in [
        ({"bits": 3}, ValueError, "bits must be 8 or 4, not 3"),
        ({"exclude": ["2"]}, ValueError, "'2', which names no module"),
        ({"calibrate": flow.ones(4)}, TypeError, "a function that runs the model, not Tensor"),
        ({"calibrate": lambda: None}, ValueError, "called none of the layers"),
        ({"model": model[0].weight}, TypeError, "expected an nn.Module"),
        ({"model": nn.Sequential(*model, nn.LazyLinear(4))}, ValueError, "2 is lazy"),
    ]:
        with pytest.raises(error, match=f"quantize_: .*{message}"):
            quantize_(**{"model": model} | arguments)
    model[1].weight.data[1, 1] = float("nan")
    with pytest.raises(ValueError, match="the weight of 1 has a NaN"):
        quantize_(model)
    assert all(x.is_floating_point() for x in model.parameters())
    with pytest.raises(RuntimeError, match=r"\[2, 5\] does not fit a weight of shape \[4, 4\]"):
        quantize_(model[0])(flow.ones(2, 5))
    with pytest.raises(ValueError, match="fuse a layer before it is quantised"):
        nn.utils.fuse_linear_bn_eval(model[0].eval(), nn.BatchNorm1d(1).eval())


@pytest.mark.slow
@pytest.mark.parametrize("is_undoing", [False, True])
def test_ctrl_c_between_tied_layers_leaves_them_tied(is_undoing, monkeypatch):
    def interrupt(layer, name, value):
        monkeypatch.undo()
        raise KeyboardInterrupt

    model, tokens = quantize_(Tied()) if is_undoing else Tied(), flow.tensor(TOKENS)
    expected = model(tokens)
    monkeypatch.setattr(nn.Linear, "__setattr__", interrupt, raising=False)
    with pytest.raises(KeyboardInterrupt):
        (dequantize_ if is_undoing else quantize_)(model)
    assert model.head.weight is model.table.weight and model.head.weight.is_floating_point() == is_undoing
    assert (model(tokens) - expected).std() < 0.02 * expected.std()


@pytest.mark.slow
def test_an_average_of_models_keeps_the_codes():
    layer = quantize_(nn.Linear(70, 21), 4)
    average = flow.optim.swa_utils.AveragedModel(layer, avg_fn=flow.optim.swa_utils.get_ema_avg_fn(0.9))
    for _ in range(2):
        average.update_parameters(layer)
    assert bits([average.module.weight]) == bits([layer.weight])


@pytest.mark.slow
def test_a_compiled_model_can_be_calibrated():
    layer, x = nn.Linear(70, 21), flow.randn(3, 70)
    compiled = flow.compile(copy.deepcopy(layer))
    with pytest.warns(UserWarning, match="cannot be calibrated"):
        quantize_(compiled, 4, calibrate=lambda: compiled(x))
    assert bits([compiled(x)]) == bits([quantize_(layer, 4, calibrate=lambda: layer(x))(x)])


@pytest.mark.parametrize(("depth", "outputs", "rows"), [(0, 3, 2), (3, 0, 2), (3, 3, 0)])
def test_empty_sizes(depth, outputs, rows):
    layer = quantize_(nn.Linear(depth, outputs), 4)
    assert_same(layer(flow.ones(rows, depth)), layer.bias.expand(rows, outputs))
