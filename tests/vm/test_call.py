import minitensor as flow
from minitensor.vm import executor
from minitensor_kernels.cpu import compiler


def test_a_new_number_prepares_nothing():
    x = flow.ones(5)
    x * 1.5
    before = set(executor.prepared)
    assert [(x * number)[0].item() for number in (2.5, -0.5)] == [2.5, -0.5]
    assert set(executor.prepared) == before


def test_a_new_shape_compiles_nothing():
    def step(batch, channels, side):
        x = flow.ones(batch, channels, side, side, requires_grad=True)
        weight = flow.ones(channels + 1, channels, 3, 3, requires_grad=True)
        flow.nn.functional.max_pool2d(flow.conv2d(x, weight).relu(), 2).backward(
            flow.ones(batch, channels + 1, *[side // 2 - 1] * 2)
        )

    step(2, 20, 8)
    before = set(compiler._addresses)
    step(3, 33, 12)
    assert set(compiler._addresses) == before


def test_the_cache_of_prepared_calls_is_bounded(monkeypatch):
    monkeypatch.setattr(executor, "CACHE_SIZE", 10)
    for size in range(1, 40):
        assert flow.ones(size).sum().item() == size
        assert len(executor.prepared) <= 10 or size == 1
