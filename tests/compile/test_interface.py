"""What `compile` returns, and the rest of `compiler`."""

import copy
import inspect
import pickle
import threading

import pytest

import minitensor as flow
from minitensor import nn
from tests.compile.support import Calling, is_compiled, mlp, plans_of, rows, whole
from tests.support import bits


def test_a_compiled_module_stands_for_its_model():
    compiled = whole(model := mlp())
    compiled.note = "shared"
    assert isinstance(compiled, nn.Sequential) and compiled._orig_mod is model and model.note == "shared"
    assert list(compiled.state_dict()) == list(model.state_dict()) and repr(compiled) == repr(model)
    assert compiled.eval() is compiled.to("cpu") is compiled and not model.training
    assert len(compiled) == 3 and compiled[0] is model[0] and not hasattr(compiled, "absent")
    assert is_compiled(compiled(rows())) and is_compiled(compiled.forward(rows())) and not is_compiled(model(rows()))
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    compiled[1] = nn.Tanh()
    del compiled[0]
    assert [type(layer) for layer in model] == [nn.Tanh, nn.Linear]


def test_a_compiled_module_as_a_child():
    outer = nn.Sequential(whole(mlp()), nn.ReLU()).double()
    outer.load_state_dict(nn.Sequential(mlp()).state_dict())
    assert list(outer.state_dict()) == ["0.0.weight", "0.0.bias", "0.2.weight", "0.2.bias"]
    assert bits([whole(outer)(rows().double())]) == bits([mlp().double()(rows().double()).relu()])


@flow.compile(mode="max-autotune", dynamic=False)
def doubled(x):
    """Twice."""
    return x * 2


class Decorated(nn.Linear):
    @flow.compile
    def forward(self, x):
        return super().forward(x).relu()


def in_place():
    model = mlp()
    assert model.compile(fullgraph=True) is None
    return model


@pytest.mark.parametrize("make", [lambda: whole(mlp()), in_place, lambda: Decorated(8, 8)])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_compiled_and_has_its_own_weights(make, copied):
    model = make()
    assert is_compiled(y := model(rows()))
    other = copied(model)
    other(rows()).sum().backward()
    assert is_compiled(z := other(rows())) and bits([y]) == bits([z])
    assert all(x.grad is None for x in model.parameters()) and all(x.grad is not None for x in other.parameters())


def test_a_decorated_function_keeps_its_name():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice.") and pickle.loads(
        pickle.dumps(doubled)
    ) is doubled
    assert is_compiled(doubled(rows().requires_grad_()))


def test_is_compiling_and_reset():
    compiled = whole(lambda x: x + flow.compiler.is_compiling())
    assert compiled(flow.zeros(())).item() == 1 and not flow.compiler.is_compiling()
    flow.compiler.reset()
    assert not plans_of(compiled)


def test_a_function_that_only_is_compiling_leads_astray():
    compiled = whole(lambda x: x * x.item() if flow.compiler.is_compiling() else x * x)
    assert is_compiled(compiled(flow.ones((), requires_grad=True)))


def test_it_can_be_turned_off(monkeypatch):
    assert flow.compile(len, disable=True) is len
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert flow.compile()(len) is len


def test_bad_arguments():
    with pytest.raises(TypeError, match="speed"):
        flow.compile(len, speed=1)
    with pytest.raises(TypeError, match="a module or a function, not int"):
        flow.compile(3)


def test_threads_share_a_plan():
    compiled, found = whole(mlp()), {}
    compiled(rows())

    def work(seed):
        found[seed] = {tuple(bits([compiled(rows(seed=seed))])) for _ in range(50)}

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {seed: {tuple(bits([mlp()(rows(seed=seed))]))} for seed in range(3)}


def test_the_profiler_sees_each_kernel():
    compiled = whole(mlp())
    with flow.profiler.profile() as profile:
        compiled(rows())
    assert sum("linear" in event.name for event in profile.events()) == 2


def test_a_class_method():
    class Maths:
        factor = 2

        @classmethod
        @whole
        def scaled(cls, x):
            return x * cls.factor

    assert Maths.scaled(flow.ones(())).item() == Maths().scaled(flow.ones(())).item() == 2


def test_a_shallow_copy_of_a_module_that_is_compiled_in_place_runs_itself():
    (model := Calling(lambda self, x: self.first(x) * self.gain)).gain = 1
    model.compile()
    (other := copy.copy(model)).gain = 2
    assert is_compiled(y := other(rows())) and bits([y]) == bits([model(rows()) * 2])
