import pytest

import minitensor as flow
from minitensor import nn
from minitensor.nn.modules import module as everywhere
from tests.graph.support import Inference
from tests.support import assert_same


class Scale(nn.Module):
    def forward(self, x, factor=2):
        return x * factor


def test_forward_hooks_replace_inputs_and_outputs_in_order():
    module = Scale()
    module.register_forward_pre_hook(lambda _, args: args[0] + 1)
    module.register_forward_pre_hook(lambda _, args: (args[0] * 10,), prepend=True)
    module.register_forward_hook(lambda _, args, output: -output)
    with module.register_forward_hook(lambda _, args, output: output + args[0], prepend=True):
        assert module(1) == -33
    assert module(1) == -22


def test_hooks_see_and_change_keywords():
    module = Scale()
    module.register_forward_pre_hook(lambda _, args, kwargs: (args, {"factor": kwargs["factor"] + 1}), with_kwargs=True)
    module.register_forward_hook(lambda _, args, kwargs, output: (kwargs, output), with_kwargs=True)
    assert module(2, factor=4) == ({"factor": 5}, 10)
    module.register_forward_pre_hook(lambda *_: 1, with_kwargs=True)
    with pytest.raises(RuntimeError, match=r"\(args, kwargs\)"):
        module(2, factor=4)
    with pytest.raises(TypeError, match="callable"):
        module.register_forward_hook(None)


def test_a_hook_may_remove_itself():
    module = Scale()
    handle = module.register_forward_hook(lambda *_: handle.remove() or 0)
    assert [module(1), module(1)] == [0, 2]


def test_always_call_hooks_run_once_whatever_fails():
    module, seen = Scale(), []
    module.register_forward_hook(lambda _, args, output: seen.append(("before", output)), always_call=True)
    module.register_forward_hook(lambda *_: 1 / 0)
    module.register_forward_hook(lambda _, args, output: seen.append(("after", output)), always_call=True)
    with pytest.raises(ZeroDivisionError):
        module(1)
    module.register_forward_hook(lambda *_: {}["oops"], always_call=True)
    with pytest.warns(UserWarning, match="oops"), pytest.raises(TypeError):
        module(None)
    assert seen == [("before", 2), ("after", 2), ("before", None), ("after", None)]


def test_backward_hooks_see_and_replace_gradients():
    module, seen = Scale(), []
    module.register_full_backward_pre_hook(lambda _, grad_output: (grad_output[0] * 10,))
    module.register_full_backward_hook(lambda _, grad_input, grad_output: (grad_input[0] + 1, None))
    module.register_full_backward_hook(lambda *call: seen.append(call), prepend=True)
    x = flow.tensor(1.0, requires_grad=True)
    y = module(x, 3)
    y.backward(retain_graph=True)
    assert seen == [(module, (30, None), (10,))]
    y.backward()
    assert x.grad == 62 and len(seen) == 2


def test_a_backward_hook_runs_when_only_parameters_need_gradients():
    module, seen = nn.Linear(2, 1), []
    module.register_full_backward_hook(lambda _, *grads: seen.append(grads))
    module(flow.ones(2)).backward()
    assert seen == [((None,), (1,))]
    assert_same(module.weight.grad, [[1, 1]])


def test_an_unused_output_has_no_gradient():
    class Split(nn.Module):
        def forward(self, x):
            return x * 2, "label", x * 3

    module, seen = Split(), []
    module.register_full_backward_hook(lambda _, *grads: seen.append(grads))
    _, label, last = module(flow.tensor(1.0, requires_grad=True))
    last.backward()
    assert label == "label" and seen == [((3,), (None, None, 1))]


def test_backward_hooks_that_cannot_work_say_so():
    x = flow.ones(2, requires_grad=True)
    module = nn.Identity()
    module.register_full_backward_hook(lambda *_: (None, None))
    with pytest.raises(RuntimeError, match="tuple of 1 gradients, but gave 2"):
        module(x).sum().backward()
    with pytest.warns(UserWarning, match="will not run"):
        module([x])
    in_place = nn.ReLU(inplace=True)
    in_place.register_full_backward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="clone"):
        in_place(x * 2)


def test_global_hooks_run_for_every_module_ahead_of_its_own():
    model, seen = nn.Sequential(Scale()), []
    model[0].register_forward_hook(lambda _, args, output: output * 10)
    with (
        everywhere.register_module_forward_pre_hook(lambda module, _: seen.append(type(module))),
        everywhere.register_module_forward_hook(lambda _, args, output: output + 1),
        everywhere.register_module_full_backward_hook(lambda _, grads, __: (grads[0] * 3,)),
    ):
        (y := model(x := flow.ones((), requires_grad=True))).backward()
    assert (y.item(), x.grad.item(), seen, model(1)) == (31, 180, [nn.Sequential, Scale], 20)


def test_a_graph_notices_a_global_hook():
    graph, x = Inference(Scale()), flow.ones(2)
    assert graph(x).tolist() == [2, 2]
    with everywhere.register_module_forward_hook(lambda _, args, output: output + 1):
        assert graph(x).tolist() == [3, 3]
    assert graph(x).tolist() == [2, 2]


def test_a_registration_hook_replaces_what_a_module_takes():
    with everywhere.register_module_parameter_registration_hook(lambda _, name, x: nn.Parameter(x.to("meta"))):
        assert nn.Linear(2, 2).weight.is_meta
    assert not nn.Linear(2, 2).weight.is_meta


def test_pytorchs_dicts_of_hooks_are_live():
    module = Scale()
    before, after = module.register_forward_pre_hook(lambda _, args: args[0] + 1), module.register_forward_hook(print)
    assert module._forward_hooks == {after.id: print} and not module._backward_hooks
    module._forward_hooks = {}
    assert module(1) == 4
    del module._forward_pre_hooks[before.id]
    assert module(1) == 2
