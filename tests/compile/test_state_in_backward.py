"""A hook or a Function's backward goes by the state that it finds, which may have changed since forward."""

import types

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.autograd import Function, grad
from minitensor.graph.compiled.backward import CompiledBackward
from tests.compile.support import Calling, check_program, mlp, rows


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, holder):
        ctx.holder, ctx.factors = holder, holder.gains
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return -g * ctx.holder.strength * ctx.holder.weight * ctx.factors[0], None


def reversing(forward):
    model = Calling(forward)
    model.strength, model.gains, model.weight = 1.0, [1.0], nn.Buffer(flow.ones(()))
    return model


CHANGES = {
    "attribute": lambda model: setattr(model, "strength", 2.0),
    "container": lambda model: model.gains.insert(0, 2.0),
    "data": lambda model: setattr(model.weight, "data", flow.tensor(2.0)),
    "values": lambda model: model.weight.fill_(2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_set_in_forward", [False, True])
def test_what_a_function_holds(change, is_set_in_forward):
    def forward(self, x):
        if is_set_in_forward:
            self.strength = 0.5
        return Reverse.apply(self.first(x), self), self.second(x)

    def program(wrap):
        outputs = wrap(model := reversing(forward))(rows())
        CHANGES[change](model)
        for output in outputs:
            output.sum().backward()
        return [x.grad for x in model.parameters()]

    check_program(program)


def test_a_hooks_cell():
    def program(wrap):
        def function(x):
            (y := model(x)).register_hook(lambda g: g * gain)
            return y + 1

        model, gain = mlp(), 1
        y = wrap(function)(rows())
        gain = 3
        return grad(y.sum(), model[0].weight)

    check_program(program)


def test_what_a_modules_backward_hook_reads_of_it():
    def program(wrap):
        model = Calling(lambda self, x: self.second(self.first(x)))
        model.second.gain = 1
        model.second.register_full_backward_hook(lambda module, grads, _: (grads[0] * module.gain,))
        y = wrap(model)(rows())
        model.second.gain = 3
        return grad(y.sum(), model.first[0].weight)

    check_program(program)


def test_an_argument_that_backward_reads_keeps_the_call_eager():
    compiled, x = flow.compile(lambda x, settings: Reverse.apply(x * 2, settings)), flow.ones((), requires_grad=True)
    with pytest.warns(UserWarning, match="backward reads a container or an object"):
        y = compiled(x, settings := types.SimpleNamespace(strength=1, weight=1, gains=[1]))
    settings.strength = 3
    assert grad(y, x)[0].item() == -6


def test_other_changes_cost_no_second_run(monkeypatch):
    def forward(self, x):
        settings.strength = self.strength
        return Reverse.apply(self.first(x), settings)

    def program(wrap):
        model, settings.strength = reversing(forward), 0.0
        with model.first.register_forward_hook(lambda module, args, y: y * 2):
            y = wrap(model)(rows())
        model.eval().strength = 3.0
        return grad(y.sum(), model.first[0].weight)

    settings = types.SimpleNamespace(weight=1, gains=[1])
    monkeypatch.delattr(CompiledBackward, "_eagerly")
    check_program(program)
