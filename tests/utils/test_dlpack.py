import numpy as np
import pytest

import minitensor as flow
from minitensor.core import sharing
from minitensor.utils.dlpack import from_dlpack, to_dlpack


def test_a_round_trip_shares_memory():
    x = flow.zeros(2)
    from_dlpack(to_dlpack(x)).fill_(3)
    assert x.tolist() == [3, 3]


def test_a_bare_capsule_is_of_the_older_kind_unless_it_is_read_only():
    assert '"dltensor"' in repr(flow.utils.dlpack.to_dlpack(flow.ones(2)))
    frozen = flow.from_numpy(np.frombuffer(bytes(8)))
    assert not flow.from_dlpack(flow.utils.dlpack.to_dlpack(frozen)).numpy().flags.writeable


@pytest.mark.parametrize(("copy", "seen"), [(None, 0), (False, 0), (True, 1)])
def test_a_copy_is_made_and_flagged_only_on_request(copy, seen):
    flow.from_dlpack(array := np.ones(1), device="cpu", copy=copy).zero_()
    assert array[0] == seen
    capsule = flow.ones(1).__dlpack__(max_version=(1, 0), copy=copy)
    assert sharing._flags(capsule).value == 2 * seen


def test_another_device_needs_a_copy():
    assert flow.from_dlpack(np.ones(1), device="cpu+remat").device == flow.device("cpu+remat")
    with pytest.raises(ValueError, match="without a copy"):
        flow.from_dlpack(np.ones(1), device="cpu+remat", copy=False)
