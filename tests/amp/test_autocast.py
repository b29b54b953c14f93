import asyncio
import threading
import weakref
from contextlib import contextmanager

import pytest

import minitensor as flow
import minitensor.nn.functional as F
from minitensor.amp import autocast, get_autocast_dtype, is_autocast_enabled
from minitensor.base import mode
from minitensor.base.dtypes import bfloat16, float16, float32, float64
from tests.support import assert_same, calls_of


def product(dtype=float32, device="cpu"):
    x = flow.ones(2, 2, dtype=dtype, device=device)
    return (x @ x).dtype


@contextmanager
def casts_of(weight):
    """Collects a weak reference to each cast of the weight."""
    casts = []

    def observe(op, inputs, attrs, result):
        if op.name == "clone" and inputs[0] is weight:
            casts.append(weakref.ref(result))

    with mode.using(observer=observe):
        yield casts


def test_blocks_nest_and_end():
    assert (get_autocast_dtype("cpu"), get_autocast_dtype("cuda")) == (bfloat16, float16)
    with pytest.raises(KeyError), autocast("cpu", float16):
        assert is_autocast_enabled("cpu") and not is_autocast_enabled()
        with autocast("cpu", enabled=False):
            assert product() is float32
            with autocast("cpu"):
                assert product() is float16
        with autocast("cuda", enabled=False):
            assert product() is float16
        raise KeyError
    assert mode.current().autocast is None
    with autocast("cuda"):
        assert is_autocast_enabled() and product() is float32


def test_a_decorator_may_recurse():
    @autocast("cpu")
    def nested(depth):
        return [*(nested(depth - 1) if depth else []), product()]

    assert nested(2) == [bfloat16] * 3 and product() is float32


def test_other_threads_are_left_alone():
    found, entered = [], threading.Event()
    thread = threading.Thread(target=lambda: entered.wait() and found.append(product()))
    thread.start()
    with autocast("cpu"):
        entered.set()
        thread.join()
    assert found == [float32]


def test_float64_and_integers_are_left_alone():
    with autocast("cpu"):
        assert product(float64) is float64 and product(flow.int64) is flow.int64


def test_bad_arguments():
    with pytest.raises(RuntimeError, match=r"autocast: .*'tpu'"):
        autocast("tpu")
    with pytest.raises(ValueError, match=r"autocast: .*True"):
        autocast(True)
    with pytest.raises(TypeError, match=r"autocast: .*'float16'"):
        autocast("cpu", "float16")
    with pytest.warns(UserWarning, match=r"autocast: disabled.*float64"), autocast("cpu", float64):
        assert product() is float32


@pytest.mark.parametrize(("cache_enabled", "count"), [(None, 1), (False, 3)])
def test_a_weight_is_cast_once_in_the_outermost_block(cache_enabled, count, without_gc):
    x, weight = flow.ones(1, 2), flow.ones(2, 2, requires_grad=True)
    with casts_of(weight) as casts, autocast("cpu", cache_enabled=cache_enabled):
        for _ in range(3):
            with autocast("cpu"):
                F.linear(x, weight).sum().backward()
    assert len(casts) == count and all(cast() is None for cast in casts)
    assert weight.grad.dtype is float32
    assert_same(weight.grad, [[3, 3], [3, 3]])


def test_the_cache_follows_the_weight_and_the_modes():
    x, weight = flow.ones(1), flow.ones(1, 1, requires_grad=True)
    with autocast("cpu"):
        with flow.no_grad():
            F.linear(x, weight)
        assert F.linear(x, weight).requires_grad
        weight.data.mul_(2)
        assert F.linear(x, weight).float().item() == 2
        weight.data = flow.ones(1, 1).mul_(3)
        assert F.linear(x, weight).float().item() == 3
        with autocast("cpu", float16):
            assert F.linear(x, weight).dtype is float16
        assert not F.linear(x, weight.requires_grad_(False)).requires_grad


def test_a_network_trains_with_float32_parameters():
    nn = flow.nn
    layers = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    optimizer, x, labels = flow.optim.SGD(layers.parameters(), 0.1), flow.randn(6, 2, 4, 4), flow.arange(6) % 3
    for _ in range(30):
        optimizer.zero_grad()
        with autocast("cpu"):
            features = layers[:2](x)
            loss = F.cross_entropy(layers[2:](features), labels)
        loss.backward()
        optimizer.step()
    assert (features.dtype, loss.dtype) == (bfloat16, float32) and loss.item() < 0.1
    assert {p.grad.dtype for p in layers.parameters()} == {float32}


@pytest.mark.slow
def test_the_lists_for_cuda(cuda):
    x = flow.ones(2, 2, dtype=float16, device=cuda)
    with autocast("cuda"):
        assert product(device=cuda) is float16
        wide = [x.exp(), x**2, x.rsqrt(), x.sum(), x.softmax(0), F.mse_loss(x, x), x[0].dot(x[0].float())]
        kept = [x.mean(), x.var(), x.relu(), x.clone().exp_(), x.sum(dtype=float16), x.softmax(0, float16)]
    assert [y.dtype for y in wide] == [float32] * len(wide)
    assert [y.dtype for y in kept] == [float16] * len(kept)
    with autocast("cpu"):
        assert product(device=cuda) is float32


def test_a_cached_cast_goes_with_its_weight(without_gc):
    before = flow.cpu.memory_allocated()
    with flow.autocast("cpu"):
        for _ in range(3):
            flow.ones(8, 8, requires_grad=True) @ flow.ones(8, 8)
        assert flow.cpu.memory_allocated() == before


@pytest.mark.parametrize("cache_enabled", [True, False])
@pytest.mark.parametrize("factors", [[2**-9, 1], [2**-9] * 8 + [1]], ids=["twice", "often"])
def test_the_gradients_of_a_reused_weight_add_up_in_float32(factors, cache_enabled):
    weight = flow.ones(1, 1, requires_grad=True)
    with autocast("cpu", cache_enabled=cache_enabled):
        results = [F.linear(flow.full((1,), float(factor)), weight) for factor in factors]
    flow.cat(results).sum().backward()
    assert weight.grad.item() == sum(factors)


def test_gradients_that_meet_once_in_half_precision_take_no_cast():
    x = flow.ones(2, dtype=bfloat16, requires_grad=True)
    y = x.relu() + x
    assert "clone" not in calls_of(lambda: y.backward(flow.ones_like(y)))


def test_a_hook_on_a_cast_sees_its_own_dtype():
    weight, seen = flow.ones(1, requires_grad=True), []
    (cast := weight.half()).register_hook(lambda gradient: seen.append(gradient.dtype))
    (cast * 2 + cast * 3 + cast).backward()
    assert (seen, weight.grad.item()) == ([float16], 6)


def test_a_number_over_a_tensor_is_a_reciprocal(plain):
    x = flow.full((1,), 2**-15, dtype=float16, device=plain)
    with autocast(plain.type, float16):
        assert (2 / x).dtype is x.reciprocal().dtype is (float32 if x.is_cuda else float16)


def test_as_a_decorator_it_covers_coroutines_and_generators():
    @autocast("cpu")
    async def serve():
        return product()

    @autocast("cpu")
    def stream():
        yield product()

    assert asyncio.run(serve()) is bfloat16
    assert [(dtype, product()) for dtype in stream()] == [(bfloat16, float32)]


@pytest.mark.parametrize(
    ("enabled", "cast_inputs", "expected"),
    [
        (True, None, [bfloat16, float16, float16]),
        (True, float32, [float32] * 3),
        (False, float32, [bfloat16, float32, float32]),
    ],
)
def test_a_custom_function_runs_both_ways_under_one_autocast(enabled, cast_inputs, expected):
    class Doubling(flow.autograd.Function):
        @staticmethod
        @flow.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, x):
            seen.extend([x.dtype, product()])
            return x * 2

        @staticmethod
        @flow.amp.custom_bwd(device_type="cpu")
        def backward(ctx, gradient):
            seen.append(product())
            return gradient * 2

    seen, x = [], flow.ones(1, dtype=bfloat16, requires_grad=True)
    with autocast("cpu", float16, enabled):
        y = Doubling.apply(x)
    y.backward()
    assert (seen, x.grad.dtype, x.grad.item()) == (expected, bfloat16, 2)
