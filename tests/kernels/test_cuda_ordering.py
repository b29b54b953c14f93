"""How many launches CUDA's sorts, scans and searches take, and how much they read. tests/ops checks their values."""

import pytest

import minitensor as flow

pytestmark = pytest.mark.slow

# The shape of x, the call, its launches, and at most how many times it reads as many bytes as x has.
CASES = {
    "sort of short rows": ((300, 20), lambda x: x.sort(), 1, 1),
    "sort of rows that fill a tile": ((3, 2048), lambda x: x.sort(), 1, 1),
    "sort of a long row": ((49152,), lambda x: x.argsort(), 20, 18),
    "topk of a vocabulary": ((49152,), lambda x: x.topk(50), 2, 1.1),
    "cumsum of rows": ((40, 500), lambda x: x.cumsum(1), 1, 1),
    "cumsum of a long row": ((49152,), lambda x: x.cumsum(0), 3, 2.1),
    "cumsum of columns": ((16, 1024), lambda x: x.cumsum(0), 1, 1),
    "searchsorted": ((4096,), lambda x: flow.searchsorted(x[:32], x), 1, 1.2),
    "nonzero_static": ((49152,), lambda x: flow.nonzero_static(x, size=8), 5, 1.6),
}


@pytest.mark.parametrize("case", CASES)
def test_launches_and_bytes(case, emulate):
    (shape, call, launches, readings), gpu = CASES[case], emulate().gpu(0)
    x = flow.randn(shape).cuda()
    flow.cuda.synchronize()
    gpu.profile = []
    call(x)
    flow.cuda.synchronize()
    assert len(gpu.profile) == launches
    assert x.nbytes <= sum(run.bytes_read for run in gpu.profile) <= readings * x.nbytes
