import random
import zlib

import pytest

from minitensor_kernels.cpu import checksum
from minitensor_kernels.cpu.checksum import crc32, joined


@pytest.mark.parametrize("nbytes", [0, 100, 1 << 14, (1 << 14) + 255, 70_001])
@pytest.mark.parametrize("start", [0, 1, 0xFFFFFFFF, 0x9E3779B9])
def test_it_is_zlibs(nbytes, start):
    data = random.Random(nbytes).randbytes(nbytes + 3)
    forms = data[3:], memoryview(data)[3:], memoryview(bytearray(data))[3:]
    assert {crc32(form, start) for form in forms} == {zlib.crc32(data[3:], start)}


@pytest.mark.parametrize("cut", [0, 1, 77, 1000])
def test_two_are_joined(cut):
    data = random.Random(0).randbytes(1000)
    assert joined(zlib.crc32(data[:cut]), zlib.crc32(data[cut:]), 1000 - cut) == zlib.crc32(data)


@pytest.mark.parametrize("lanes", [2, 4])
def test_narrower_vectors_fold_alike(lanes, monkeypatch):
    if (widest := checksum.folding_kernel()) is None or widest.variant[0] <= lanes:
        pytest.skip("this processor has no wider ones")
    monkeypatch.setattr(checksum, "folding_kernel", lambda: widest._replace(variant=(lanes,)))
    data = random.Random(0).randbytes(20_001)
    assert crc32(data, 7) == zlib.crc32(data, 7)
