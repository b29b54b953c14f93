"""Where the samples of a batch lie.

Shuffled samples are in no cache, and it takes five loads in a row to get from one to its address. The shortcut's loop
is tight enough for those of several samples to overlap.
"""

from array import array
from typing import Any

from minitensor.base.spec import Spec
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.core.views import ViewLink, edge_of
from minitensor.vm.rows import fixed_address
from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu.cpython import Shortcut, exported, shortcut, type_of


def _addresses_of(samples: list[Any], spec: Spec) -> bytes | None:
    """As int64. None unless all are tensors of this spec that need no gradient, and have a `fixed_address`."""
    addresses = array("q")
    for x in samples:
        if not isinstance(x, Tensor) or x._spec is not spec or edge_of(x):
            return None
        if (address := fixed_address(x._storage.vm)) is None:
            return None
        addresses.append(address + x._offset)
    return addresses.tobytes()


def _addresses(code: Shortcut) -> None:
    given, spec = code.arguments(2)
    samples = code.own("PySequence_Tuple", given)
    addresses = code.own("PyBytes_FromStringAndSize", 0, 8 * code.length(samples))
    start = code.call("PyBytes_AsString", addresses)
    with code.each(samples) as (place, sample):
        code.require(type_of(sample) == code.constant("Tensor"))
        x = code.slots(sample, Tensor)
        code.require((x["_spec"] == spec) & (x["_edge"] == code.none))
        with code.when(x["_view"] != code.none):
            base = code.slots(code.slots(x["_view"], ViewLink)["base"], Tensor)
            code.require(base["_edge"] == code.none)
        vm = code.slots(code.slots(x["_storage"], Storage)["vm"], VmStorage)
        code.require((type_of(vm.ref) == code.constant("VmStorage")) & (vm["tag"] == code.none))
        code.require(type_of(vm["address"]) == exported(code, "PyLong_Type"))
        code.store(start + 8 * place, code.integer(vm["address"]) + code.integer(x["_offset"]))
    code.give(addresses)


addresses_of = shortcut(_addresses_of, _addresses, Storage, Tensor, ViewLink, VmStorage)
