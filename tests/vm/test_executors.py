"""What holds for every executor."""

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.graph.tracer import Tracer
from minitensor.vm import executor, runtime
from minitensor.vm.storage import NoAddressError


@pytest.mark.parametrize("name", ["cpu", "cpu+remat", "meta", "meta+remat", "cuda", "cuda+remat"])
def test_what_each_can_do(name, request, no_budget):
    if "cuda" in name:
        request.getfixturevalue("cuda")
    x = flow.ones(256, device=name)
    ours, storage = runtime.executor_for(x.device), x._storage.vm
    assert (ours.has_values, ours.can_spill) == ("meta" not in name, "remat" in name)
    x._storage.point_at(ours.adopt(ours.store(storage)))
    assert x._storage.vm is not storage and (x.is_meta or x.tolist() == [1] * 256)
    with x._storage.vm.pin() as pinned:
        assert (pinned.device, pinned.nbytes) == (x.device._plain, 1024)
        assert isinstance(pinned.address, int) is ours.has_values
    if ours.can_spill or not ours.has_values:
        with pytest.raises(NoAddressError):
            storage.pin_for_life()


def test_the_tracer_stands_in_for_every_device_with_calls_of_its_own():
    x, tracer = flow.ones(7, 11), Tracer()
    before = set(executor.prepared)
    with tracer.installed():
        x.exp().to("meta")
        assert runtime.executor_for(x.device) is tracer
        with pytest.raises(nn.graph.TraceError, match="values cannot be read"):
            x._storage.vm.pin()
    assert [node.op.name for node in tracer.nodes] == ["exp", "transfer"]
    assert set(executor.prepared) == before and x.exp().sum() > 0


def test_a_trace_refuses_to_load_and_leaves_the_tensor_offloaded():
    x = flow.ones(3).offload()
    with pytest.raises(nn.graph.TraceError, match="cannot be loaded"):
        nn.Graph.trace(lambda: x.load() + 1)()
    assert x.is_offloaded() and x.load().tolist() == [1, 1, 1]
