import ctypes
import errno
import mmap
import os
import re
import sys
import time
from pathlib import Path

import pytest

from minitensor.memory.mapped_extent import MappedExtent, sweeper
from tests.support import run_python

NBYTES = 40 * mmap.PAGESIZE + 5
pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"), pytest.mark.usefixtures("fresh_spill")]


def resident(address):
    """None if no mapping starts there."""
    found = re.search(rf"^{address:x}-.*?^Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    return found and 1024 * int(found[1])


def test_a_drop_frees_the_pages_and_loses_nothing_and_destruction_unmaps(without_gc):
    mapped, data = MappedExtent(NBYTES), os.urandom(NBYTES)
    address = mapped.address
    assert address % mmap.PAGESIZE == 0 and os.fstat(mapped._extent.descriptor).st_blocks * 512 >= NBYTES
    ctypes.memmove(address, data, NBYTES)
    assert resident(address) >= NBYTES
    mapped.drop()
    assert (resident(address), ctypes.string_at(address, NBYTES)) == (0, data)
    del mapped
    assert "(deleted)" not in "".join(
        re.findall(rf"^{address:x}-.*", Path("/proc/self/maps").read_text(), re.MULTILINE)
    )


def test_pages_that_other_code_has_read_are_dropped_again_unless_they_are_wanted():
    dropped, wanted = both = [MappedExtent(16 << 20) for _ in range(2)]
    for mapped in both:
        ctypes.memset(mapped.address, 7, mapped.nbytes)
        mapped.drop()
    wanted.bring_back()
    sweeper.start()
    assert all(ctypes.string_at(x.address, x.nbytes).count(7) == x.nbytes for x in (wanted, dropped))
    deadline = time.monotonic() + 60
    while resident(dropped.address) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (resident(dropped.address), resident(wanted.address)) == (0, wanted.nbytes)
    dropped.bring_back()


def test_a_full_disk_is_an_error_at_once(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match=r"No space left.*set_spill"):
        MappedExtent(NBYTES)


def test_neither_side_of_a_fork_sees_the_others_writes_and_a_failed_drop_loses_nothing():
    code = """
        import ctypes, os
        from unittest import mock
        from minitensor.memory.mapped_extent import MappedExtent
        mapped, freed, (read, write) = MappedExtent(1 << 18), MappedExtent(1), os.pipe()
        view = (ctypes.c_char * (1 << 18)).from_address(mapped.address)
        view[0] = view[1 << 16] = view[1 << 17] = b"o"
        ctypes.memset(freed.address, 7, 1)
        if not (child := os.fork()):
            os.read(read, 1)
            view[0] = b"c"
            mapped.drop()
            print(view[:3 << 16:1 << 16], ctypes.string_at(freed.address, 1)[0], flush=True), os._exit(0)
        view[1 << 16] = b"p"
        with mock.patch("os.pwrite", side_effect=OSError(28, "full")):
            try:
                mapped.drop()
            except OSError:
                print("refused", flush=True)
        mapped.drop()
        view[1 << 17] = b"q"
        del freed
        ctypes.memset((other := MappedExtent(1)).address, 9, 1)
        os.write(write, b"!"), os.waitpid(child, 0), mapped.drop()
        print(view[:3 << 16:1 << 16])
    """
    assert run_python(code) == "refused\nb'coo' 7\nb'opq'\n"
