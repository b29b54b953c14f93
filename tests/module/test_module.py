import copy
import pickle

import pytest

import minitensor as flow
from minitensor import nn
from tests.support import assert_same


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.scale = nn.Parameter(flow.ones(3))
        self.register_buffer("offset", flow.zeros(3))
        self.register_buffer("count", flow.tensor(7), persistent=False)
        self.first.register_buffer("offset", self.offset)

    def forward(self, x):
        return self.second(self.first(x)) * self.scale + self.offset


def names(pairs):
    return [name for name, _ in pairs]


def duplicates(thing):
    return [copy.deepcopy(thing), pickle.loads(pickle.dumps(thing))]


def test_a_parameter_is_a_leaf_on_its_datas_memory():
    data = flow.ones(2, requires_grad=True) * 2
    parameter = nn.Parameter(data)
    assert parameter.is_leaf and parameter.requires_grad and parameter.data_ptr() == data.data_ptr()
    assert type(parameter + 1) is type(parameter.detach()) is flow.Tensor
    assert repr(parameter) == "Parameter containing:\ntensor([2., 2.], requires_grad=True)"
    assert nn.Parameter().shape == (0,)
    with pytest.raises(TypeError, match="Parameter: data must be a tensor, not list"):
        nn.Parameter([1.0])
    with pytest.raises(RuntimeError, match="int64"):
        nn.Parameter(flow.arange(2))


@pytest.mark.parametrize("requires_grad", [True, False])
def test_a_parameter_survives_copying(requires_grad):
    parameter = nn.Parameter(flow.randn(2), requires_grad)
    parameter.note = "kept"
    for other in duplicates(parameter):
        assert (type(other), other.requires_grad, other.note) == (nn.Parameter, requires_grad, "kept")
        assert other.data_ptr() != parameter.data_ptr()
        assert_same(other, parameter)


def test_parameters_and_buffers_never_lie_channels_last():
    first, second = (nn.functional.max_pool2d(flow.randn(2, 3, 4, 4), 2) for _ in range(2))
    assert first._storage.vm.tag is not None
    nn.Module().register_buffer("images", second)
    assert nn.Parameter(first)._storage.vm.tag is None and second._storage.vm.tag is None


def test_members_are_listed_once_and_in_order():
    model = Tied()
    model.again = model.first
    assert names(model.named_parameters()) == ["scale", "first.weight", "first.bias", "second.bias"]
    assert "second.weight" in names(model.named_parameters(remove_duplicate=False))
    assert names(model.named_parameters("net", recurse=False)) == ["net.scale"]
    assert names(model.named_buffers()) == ["offset", "count"]
    assert names(model.named_children()) == ["first", "second"]
    assert names(model.named_modules()) == ["", "first", "second"]
    assert names(model.named_modules(remove_duplicate=False)) == ["", "first", "second", "again"]
    assert {"scale", "offset", "first", "forward"} <= set(dir(model))


def test_members_are_found_by_path():
    model = nn.Sequential(Tied())
    assert model.get_submodule("") is model and model.get_submodule("0.first") is model[0].first
    assert model.get_parameter("0.scale") is model[0].scale and model.get_buffer("0.count") is model[0].count
    with pytest.raises(AttributeError, match="Tied has no module 'scale'"):
        model.get_submodule("0.scale")
    with pytest.raises(AttributeError, match="Tied has no parameter 'offset'"):
        model.get_parameter("0.offset")


def test_assigning_replaces_a_member_in_its_place():
    model = Tied()
    model.first, model.count, model.scale = nn.ReLU(), flow.tensor(8), None
    assert names(model.named_children()) == ["first", "second"]
    assert list(model.state_dict()) == ["offset", "second.weight", "second.bias"]
    model.plain = 1
    model.plain, model.offset = nn.Parameter(flow.ones(1)), nn.Parameter(flow.ones(1))
    assert names(model.named_parameters(recurse=False)) == ["plain", "offset"]
    assert names(model.named_buffers()) == ["count"]
    del model.plain
    assert not hasattr(model, "plain")


def test_a_wrapper_may_forward_attributes_to_its_first_child():
    class Wrapper(nn.Module):
        def __getattr__(self, name):
            return super().__getattr__(name) if name in self._modules else getattr(self.inner, name)

    wrapper = Wrapper()
    wrapper.inner = nn.Linear(2, 3)
    assert wrapper.in_features == 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda m: setattr(m, "scale", flow.ones(3)), TypeError, "cannot assign Tensor as parameter 'scale'"),
        (lambda m: setattr(m, "scale", nn.ReLU()), TypeError, "cannot assign ReLU as parameter 'scale'"),
        (lambda m: setattr(m, "first", len), TypeError, "as child module 'first'"),
        (lambda m: setattr(m, "offset", 1.0), TypeError, "cannot assign float as buffer 'offset'"),
        (lambda m: m.register_buffer("scale", flow.ones(1)), KeyError, "'scale' already exists"),
        (lambda m: m.add_module("a.b", nn.ReLU()), KeyError, "contain a dot"),
        (lambda m: m.register_parameter(1, None), TypeError, "must be a string"),
        (lambda m: m.to(flow.int32), TypeError, "floating-point dtype, not int32"),
        (lambda m: m.to("tpu", flow.float64), RuntimeError, "no device 'tpu'"),
        (lambda m: m.train("eval"), ValueError, "'eval'"),
    ],
)
def test_a_refused_change_leaves_the_module_alone(change, error, message):
    model = Tied()
    before = repr(model.state_dict())
    with pytest.raises(error, match=message):
        change(model)
    assert repr(model.state_dict()) == before and model.training


def test_an_unfinished_subclass_is_told_what_it_lacks():
    class Hasty(nn.Module):
        def __init__(self, child=None):
            self.child = child

    with pytest.raises(AttributeError, match=r"before Module.__init__\(\)"):
        Hasty(nn.ReLU())
    with pytest.raises(AttributeError, match=r"super\(\).__init__\(\)"):
        Hasty()(1)
    with pytest.raises(NotImplementedError, match="forward"):
        nn.Module()(1)


def test_modes_and_functions_reach_the_whole_tree():
    model, visited = nn.Sequential(Tied()), []
    assert model.eval() is model and not any(module.training for module in model.modules())
    assert all(module.training for module in model.train().modules())
    model.apply(lambda module: visited.append(type(module).__name__))
    assert visited == ["Linear", "Linear", "Tied", "Sequential"]
    assert not model.requires_grad_(False)(flow.ones(3)).requires_grad


def test_zero_grad_drops_or_zeroes():
    model = Tied()
    model(flow.ones(3)).sum().backward(create_graph=True)
    model.zero_grad(set_to_none=False)
    assert all(not p.grad.any() and not p.grad.requires_grad for p in model.parameters())
    model.zero_grad()
    assert all(p.grad is None for p in model.parameters())


def test_to_keeps_identities_ties_and_gradients():
    model = Tied()
    model(flow.ones(3)).sum().backward()
    weight, values, grad = model.first.weight, model.first.weight.double(), model.first.weight.grad.double()
    assert model.double().cpu() is model
    assert model.second.weight is weight and model.first.offset is model.offset
    assert (weight.dtype, weight.grad.dtype, model.offset.dtype) == (flow.float64,) * 3
    assert model.count.dtype is flow.int64
    assert_same(weight, values)
    assert_same(weight.grad, grad)
    model(flow.ones(3, dtype=flow.float64)).sum().backward()
    assert model.to(flow.ones(1)).scale.grad.dtype is flow.float32


@pytest.mark.parametrize("double", [flow.float64, flow.DoubleTensor, "torch.DoubleTensor"], ids=str)
def test_type_casts_integers_too_and_keeps_ties_and_gradients(double):
    model = Tied()
    model(flow.ones(3)).sum().backward()
    weight, grad = model.first.weight, model.first.weight.grad.double()
    assert model.type(double) is model and model.second.weight is weight
    assert {x.dtype for x in (*model.parameters(), *model.buffers())} == {flow.float64}
    assert_same(weight.grad, grad)


def test_type_moves_a_model_that_then_trains(cuda):
    model = nn.BatchNorm1d(3).type(flow.cuda.FloatTensor)
    model(flow.randn(4, 3, device=cuda)).sum().backward()
    assert model.weight.grad.device == cuda and model.num_batches_tracked.item() == 1.0
    assert model.type("torch.FloatTensor").weight.grad.is_cpu


@pytest.mark.parametrize(("given", "message"), [(flow.int64, "requires grad"), ("float", "expected a dtype")])
def test_type_refuses_with_no_change(given, message):
    model = Tied()
    before = {name: x.dtype for name, x in model.state_dict().items()}
    with pytest.raises(TypeError, match=message):
        model.type(given)
    assert {name: x.dtype for name, x in model.state_dict().items()} == before


def test_to_keeps_views_of_one_storage_tied():
    model = nn.Linear(3, 2)
    model.turned = nn.Parameter(model.weight.t())
    model.register_buffer("row", model.weight.detach()[1])
    model.double()
    model.weight.data.copy_(flow.arange(6).view(2, 3))
    assert_same(model.turned, [[0, 3], [1, 4], [2, 5]])
    assert_same(model.row, [3, 4, 5])


def test_a_copied_model_is_separate_and_still_tied():
    model, x = Tied(), flow.randn(3)
    for other in duplicates(model):
        assert other.first.weight is other.second.weight is not model.first.weight
        assert_same(other(x), model(x))


def test_dropping_a_model_frees_its_memory(without_gc):
    start = flow.cpu.memory_allocated()
    model = Tied().double()
    model.register_full_backward_hook(lambda *_: None)
    model.load_state_dict(model.state_dict())
    model(flow.ones(3, dtype=flow.float64, requires_grad=True)).sum().backward()
    del model
    assert flow.cpu.memory_allocated() == start


def test_a_buffer_registers_itself():
    module = nn.Module()
    module.kept, module.cache = nn.Buffer(flow.ones(2)), nn.Buffer(flow.ones(2), persistent=False)
    module.cache = flow.zeros(3)
    assert [name for name, _ in module.named_buffers()] == ["kept", "cache"] and list(module.state_dict()) == ["kept"]
    assert module.double().kept.dtype is flow.float64


def test_set_submodule():
    model, layer = nn.Sequential(nn.Sequential(nn.Linear(1, 1))), nn.ReLU()
    for target, strict in (("0.0.weight", False), ("0.1", True)):
        with pytest.raises(AttributeError, match="has no module"):
            model.set_submodule(target, layer, strict)
    model.set_submodule("0.0", layer)
    assert model[0][0] is layer
