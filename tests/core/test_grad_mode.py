import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

import minitensor as flow


def records():
    """Whether an op is recorded now."""
    recorded = (flow.ones(1, requires_grad=True) * 2).requires_grad
    assert recorded == flow.is_grad_enabled()
    return recorded


@pytest.fixture(autouse=True)
def _mode_is_put_back():
    yield
    was_enabled = flow.is_grad_enabled()
    flow.set_grad_enabled(True)
    assert was_enabled


def test_contexts_nest_and_survive_exceptions():
    with flow.no_grad():
        with flow.enable_grad():
            assert records()
            with pytest.raises(KeyError), flow.set_grad_enabled(False):
                assert not records()
                raise KeyError
            assert records()
        assert not records()


def test_one_switch_can_be_entered_again():
    switch = flow.no_grad()
    with switch:
        with switch:
            assert not records()
        assert not records()


def test_set_grad_enabled_acts_at_once():
    flow.set_grad_enabled(False)
    assert not records()
    flow.set_grad_enabled(True)


@pytest.mark.parametrize(
    ("make", "inside"),
    [
        (lambda: flow.no_grad, False),
        (flow.no_grad, False),
        (lambda: flow.enable_grad, True),
        (flow.enable_grad, True),
        (lambda: flow.set_grad_enabled(False), False),
    ],
)
def test_decorators_act_only_during_a_call(make, inside):
    decorated = make()(records)
    assert records()
    assert (decorated.__name__, decorated.__doc__) == ("records", records.__doc__)
    with flow.set_grad_enabled(not inside):
        assert (decorated(), records()) == (inside, not inside)


def test_a_decorated_generator_has_the_mode_only_while_it_runs():
    closed = []

    @flow.no_grad()
    def generate():
        try:
            sent = yield records()
            try:
                yield sent, records()
            except KeyError:
                yield "caught", records()
            return "end"
        finally:
            closed.append(records())

    assert inspect.isgeneratorfunction(generate)
    steps = generate()
    assert (next(steps), records()) == (False, True)
    assert (steps.send("sent"), steps.throw(KeyError())) == (("sent", False), ("caught", False))
    with pytest.raises(StopIteration, match="end"):
        next(steps)
    steps = generate()
    next(steps)
    steps.close()
    assert closed == [False, False]


def test_a_block_that_a_generator_leaves_open_does_not_confuse_the_callers():
    @flow.no_grad()
    def generate():
        with flow.enable_grad():
            yield

    steps = generate()
    with flow.no_grad():
        next(steps)
    assert records()
    steps.close()


def test_a_generator_may_end_its_block_on_another_thread():
    def generate():
        with flow.no_grad():
            yield

    steps = generate()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, steps).result()
    with flow.no_grad():
        steps.close()
        assert not records()


def test_each_thread_has_its_own_mode():
    with ThreadPoolExecutor(1) as pool:
        with flow.no_grad():
            assert pool.submit(records).result()
        pool.submit(flow.set_grad_enabled, False).result()
        assert (records(), pool.submit(records).result()) == (True, False)


def test_backward_works_under_no_grad():
    x = flow.tensor(3.0, requires_grad=True)
    y = x * x
    with flow.no_grad():
        (gradient,) = flow.autograd.grad(y, x, create_graph=True)
        assert (gradient.item(), gradient.requires_grad, records()) == (6, True, False)


@pytest.mark.parametrize("switch", [flow.no_grad, flow.inference_mode()])
def test_an_async_function_is_covered_and_its_neighbours_are_not(switch):
    async def observe():
        await asyncio.sleep(0)
        return flow.is_grad_enabled()

    @switch
    async def stream():
        sent = yield await observe()
        yield sent, flow.is_grad_enabled()

    async def main():
        seen, items = await asyncio.gather(switch(observe)(), observe()), stream()
        seen += [await anext(items), flow.is_grad_enabled(), await items.asend("sent")]
        return seen + [item async for item in items]

    assert asyncio.run(main()) == [False, True, False, True, ("sent", False)]
