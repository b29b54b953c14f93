"""The methods and hooks by which a module takes part in saving, loading and converting."""

import copy
import io

import pytest

import minitensor as flow
from minitensor import nn
from tests.graph.support import Inference
from tests.support import bits


class Scale(nn.Module):
    """Version 1 called its weight `gain`, and kept half of it."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.weight, self.label = nn.Parameter(flow.ones(1)), "new"

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if prefix + "gain" in state:
            state[prefix + "weight"] = state.pop(prefix + "gain")
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if metadata.get("version", 1) < 2:
            self.weight.data *= 2

    def get_extra_state(self):
        return {"label": self.label}

    def set_extra_state(self, state):
        self.label = state["label"]


def model():
    return nn.Sequential(nn.Linear(1, 1), Scale(), nn.BatchNorm1d(1))


def test_a_module_reads_its_own_older_state():
    state = dict(model().state_dict()) | {"1.gain": flow.tensor([3.0]), "1._extra_state": {"label": "old"}}
    del state["1.weight"], state["2.num_batches_tracked"]
    assert (ours := model()).load_state_dict(state) == ([], [])
    assert (ours[1].weight.item(), ours[1].label, "1.gain" in state) == (6, "old", True)
    assert bits(ours[0].parameters()) == bits([state["0.weight"], state["0.bias"]])


def test_extra_state_and_versions_pass_through_a_file():
    (source := model())[1].label = "saved"
    flow.save(source.state_dict(), file := io.BytesIO())
    (ours := model()).load_state_dict(flow.load(io.BytesIO(file.getvalue())))
    assert (ours[1].weight.item(), ours[1].label) == (1, "saved")


def test_odd_keys_are_found_as_for_any_module():
    state = model().state_dict()
    del state["1._extra_state"], state["0.bias"]
    state.update(dict.fromkeys(["1.other", "0._extra_state", "7.weight", "1"], flow.ones(1)))
    missing, unexpected = model().load_state_dict(state, strict=False)
    assert (missing, set(unexpected)) == (["0.bias", "1._extra_state"], {"1.other", "0._extra_state", "7.weight", "1"})


@pytest.mark.parametrize("assign", [False, True])
def test_an_error_undoes_what_modules_have_loaded(plain, assign):
    ours, state = model().to(plain), dict(model().state_dict())
    before, parameters = bits(ours.parameters()), list(map(id, ours.parameters()))
    with pytest.raises(RuntimeError, match=r'(?s)which is unchanged.*size mismatch for "2.bias"'):
        ours.load_state_dict(state | {"1._extra_state": {"label": "bad"}, "2.bias": flow.ones(2)}, assign=assign)
    assert (bits(ours.parameters()), list(map(id, ours.parameters())), ours[1].label) == (before, parameters, "new")


def test_assigned_weights_stay_tied():
    ours = nn.Sequential(first := Scale(), second := Scale())
    second.weight = old = first.weight
    ours.load_state_dict(copy.deepcopy(ours.state_dict()), assign=True)
    assert first.weight is second.weight is not old


def test_a_graph_loads_its_modules_their_own_way():
    graph = Inference(Scale())
    graph.load_state_dict({"model": {"gain": flow.tensor([3.0]), "_extra_state": {"label": "old"}}})
    assert (graph.model.weight.item(), graph.model.label) == (6, "old")


def test_hooks_edit_what_is_saved_and_loaded():
    def pack(module, state, prefix, metadata):
        state[prefix + "packed"] = state.pop(prefix + "weight")

    def unpack(module, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "packed") + 1

    ours = nn.Sequential(layer := nn.Linear(1, 1))
    layer.register_state_dict_pre_hook(lambda module, prefix, keep_vars: module.weight.data.fill_(4))
    layer.register_state_dict_post_hook(pack)
    layer.register_load_state_dict_pre_hook(unpack)
    ours.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.remove("0.bias"))
    ours.load_state_dict({"0.packed": ours.state_dict()["0.packed"]})
    assert layer.weight.item() == 5


class Anchored(nn.Linear):
    """Its anchors follow it, and its table stays in float32."""

    def __init__(self):
        super().__init__(1, 1)
        self.anchors = flow.ones(1)
        self.register_buffer("table", flow.tensor([1.0001]))

    def _apply(self, fn):
        table = self.table
        super()._apply(fn)
        self.anchors, self.table = fn(self.anchors), table.to(self.table.device)
        return self


def test_converting_calls_a_modules_apply(plain):
    ours = nn.Sequential(nn.Linear(1, 1), nn.Sequential(inner := Anchored()))
    ours(flow.ones(1)).backward()
    weight = inner.weight
    ours.to(plain).half()
    converted = [*ours.parameters(), weight.grad, inner.anchors]
    assert inner.weight is weight and {(x.dtype, x.device) for x in converted} == {(flow.float16, plain)}
    assert (inner.table.item(), inner.table.device) == (pytest.approx(1.0001), plain)


def test_a_copy_goes_through_setstate():
    class Upgraded(nn.Linear):
        def __setstate__(self, state):
            super().__setstate__({"added": 3} | state)

    assert copy.deepcopy(Upgraded(1, 1)).added == 3


def test_a_property_may_stand_in_front_of_a_child():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.original = nn.ReLU()
            self.adapter = nn.Sequential(self.original)
            self.original = None

        @property
        def original(self):
            return self._modules["original"] or self.adapter[0]

    wrapper = Wrapper()
    assert list(wrapper.children()) == [wrapper.adapter] and type(wrapper.original) is nn.ReLU


def test_a_subclass_may_use_the_private_names_that_are_free_in_pytorch():
    class Watched(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self._hooks = [self.register_forward_hook(lambda module, args, output: self._convert(output))]

        def _convert(self, output):
            return output.shape

    layer = Watched().double()
    assert layer(flow.ones(3, 1).double()) == (3, 1) and len(layer._hooks) == 1


def test_the_hooks_of_an_old_pickle_are_found_whatever_restores_its_state():
    (layer := nn.Identity()).register_forward_hook(lambda module, args, output: output + 1)
    vars(layer)["_hooks"] = vars(layer).pop("_hook_records")
    assert layer(1) == 2


@pytest.mark.parametrize("kind", [nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList])
def test_an_empty_container_calls_no_method_that_a_subclass_may_have_redefined(kind):
    assert len(type("Metrics", (kind,), {"update": None, "extend": None})()) == 0
