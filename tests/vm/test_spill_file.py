"""The spill file: its space, its folder, and its way round the system's cache."""

import errno
import fcntl
import mmap
import os
import random
import sys
import tempfile

import pytest

import minitensor as flow
from minitensor.memory import available, disk_space, spill_file, spill_folder
from minitensor.remat import set_spill
from minitensor.vm import direct_io, io
from minitensor.vm.backing import SpillBacking
from minitensor.vm.io import Span
from tests.support import run_python

PAGE = mmap.PAGESIZE
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has holes, O_DIRECT and tmpfs"),
    pytest.mark.usefixtures("fresh_spill"),
]


def spilled(data):
    (backing := SpillBacking(len(data))).write(Span.over(memoryview(bytearray(data)))).start().wait()
    return backing


def pages(count):
    return spilled(bytes(count * PAGE))


def contents(backing):
    return b"".join(map(bytes, backing.chunks(0, backing.nbytes, 1 << 20)))


def pages_on_disk(backing):
    """Of data: the count of blocks would include the file system's own."""
    descriptor, count, position = backing._extent.descriptor, 0, 0
    while True:
        try:
            start = os.lseek(descriptor, position, os.SEEK_DATA)
        except OSError:
            return count // PAGE
        position = os.lseek(descriptor, start, os.SEEK_HOLE)
        count += position - start


def folder_of(backing):
    return os.path.dirname(os.readlink(f"/proc/self/fd/{backing._extent.descriptor}"))


def fail(code):
    raise OSError(code, os.strerror(code))


# Space


def test_freed_space_is_used_again_before_a_hole():
    first, _, second, kept = pages(5), pages(30), pages(5), pages(1)
    del first
    flow.cpu.empty_cache()
    position = second._extent.position
    del second
    assert (pages_on_disk(kept), pages(5)._extent.position) == (36, position)


def test_sizes_that_drift_use_freed_space_too():
    kept = pages(100)
    for count in range(1, 50):
        pages(count)
    assert pages_on_disk(kept) <= 1.5 * 149


def test_the_disk_holds_at_most_four_times_what_is_live():
    backings = [pages(1 + n % 7) for n in range(60)]
    random.Random(0).shuffle(backings)
    while len(backings) > 1:
        backings.pop()
        assert pages_on_disk(backings[0]) <= 4 * sum(backing.nbytes for backing in backings) // PAGE


@pytest.mark.parametrize("activations", [0, 20, 200], ids=["no swing", "narrow swing", "wide swing"])
def test_a_steady_loop_stops_changing_the_file_and_its_space_returns_afterwards(activations, monkeypatch):
    sizes, calls, punch, truncate = [3, 12, 1, 7, 12, 2], [], disk_space._fallocate, os.ftruncate
    monkeypatch.setattr(disk_space, "_fallocate", lambda *arguments: (calls.append(1), punch(*arguments)))
    monkeypatch.setattr(os, "ftruncate", lambda *arguments: (calls.append(1), truncate(*arguments)))
    kept, weights, history = pages(1), [pages(size) for size in sizes], []
    for _ in range(12):
        saved, gradients = [pages(1 + n % 5) for n in range(activations)], []
        for size in reversed(sizes):
            gradients.append(pages(size))
            del saved[-34:]
        for n, size in enumerate(sizes):
            weights[n] = pages(size)
            gradients.pop()
        history.append((len(calls), pages_on_disk(kept)))
    assert len(set(history[2:])) == 1
    del weights
    assert pages_on_disk(kept) < history[-1][1] / 2


def test_random_use_never_mixes_values_up():
    choices, live = random.Random(0), []
    for turn in range(400):
        if live and choices.random() < (0.8 if turn // 50 % 2 else 0.2):
            assert (pair := live.pop(choices.randrange(len(live))))[0] == contents(pair[1])
        else:
            live.append((data := choices.randbytes(choices.randrange(1, 6 * PAGE)), spilled(data)))
    assert [contents(backing) for _, backing in live] == [data for data, _ in live]


def test_spare_space_goes_back_before_the_disk_is_called_full(monkeypatch, tmp_path):
    set_spill(tmp_path)
    spare, kept, write = pages(4), pages(8), os.pwrite
    del spare

    def on_a_small_disk(descriptor, view, position):
        return fail(errno.ENOSPC) if pages_on_disk(kept) + len(view) // PAGE > 16 else write(descriptor, view, position)

    monkeypatch.setattr(os, "pwrite", on_a_small_disk)
    fits = spilled(data := os.urandom(8 * PAGE))
    with pytest.raises(OSError, match=f"{tmp_path}.*No space.*set_spill or MINITENSOR_SPILL_DIR") as held:
        pages(1)
    assert (held.value.errno, contents(fits)) == (errno.ENOSPC, data)


def test_a_read_error_names_the_folder_and_the_value_can_be_read_later(monkeypatch, tmp_path):
    set_spill(tmp_path)
    backing = spilled(b"abc")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"cannot read 3 B.*{tmp_path}.*set_spill"):
        patch.setattr(os, "preadv", lambda *_: fail(errno.EIO))
        contents(backing)
    assert contents(backing) == b"abc"


def test_a_child_keeps_its_values_in_any_file_and_makes_its_own_pending_write(tmp_path):
    code = """
        import os, sys, minitensor as flow
        from minitensor.vm.backing import SpillBacking
        from minitensor.vm.io import Span
        old, kept = flow.ones(5000).offload(), flow.ones(1).offload()
        flow.remat.set_spill(sys.argv[1])
        new, (read, write), data = flow.ones(5000).offload(), os.pipe(), memoryview(bytearray(b"a"))
        pending = (backing := SpillBacking(1)).write(Span.over(data))
        if not (child := os.fork()):
            os.read(read, 1)
            data[0] = ord("b")
            pending.wait()
            print(old.load().sum().item(), new.load().sum().item(), bytes(next(backing.chunks(0, 1, 1))), flush=True)
            os._exit(0)
        pending.wait(), old.load(), new.load(), flow.zeros(5000).offload(), flow.cpu.empty_cache()
        os.write(write, b"!"), os.waitpid(child, 0)
        print(bytes(next(backing.chunks(0, 1, 1))))
    """
    assert run_python(code, tmp_path) == "5000.0 5000.0 b'b'\nb'a'\n"


# The folder


def test_the_setting_comes_before_the_variable_and_earlier_values_stay(tmp_path, monkeypatch):
    (first := tmp_path / "first").mkdir(), (second := tmp_path / "second").mkdir()
    monkeypatch.setenv("MINITENSOR_SPILL_DIR", str(first))
    monkeypatch.chdir(tmp_path)
    earlier = spilled(b"earlier")
    set_spill("second")
    monkeypatch.chdir(first)
    later = spilled(b"later")
    assert [(folder_of(x), contents(x)) for x in (earlier, later)] == [
        (str(first), b"earlier"),
        (str(second), b"later"),
    ]
    assert not [*first.iterdir(), *second.iterdir()]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"folder": "missing"}, FileNotFoundError),
        ({"folder": __file__}, NotADirectoryError),
        ({"folder": ""}, ValueError),
        ({"folder": 3}, TypeError),
        ({"page_cache": "no"}, TypeError),
        ({"host_limit": "much"}, ValueError),
    ],
)
def test_a_bad_setting_is_refused_and_changes_nothing(options, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    set_spill(tmp_path)
    with pytest.raises(error, match="set_spill"):
        set_spill(**options)
    assert folder_of(pages(1)) == str(tmp_path)


def test_a_bad_variable_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MINITENSOR_SPILL_DIR", str(tmp_path / "missing"))
    with pytest.raises(FileNotFoundError, match=r"missing': No such file.*MINITENSOR_SPILL_DIR"):
        pages(1)


def test_a_temporary_folder_in_memory_is_passed_over(monkeypatch):
    with open("/proc/mounts") as mounts:
        if " /dev/shm tmpfs " not in mounts.read():
            pytest.skip("there is no tmpfs to try")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert folder_of(pages(1)) != "/dev/shm"
    set_spill("/dev/shm")
    assert folder_of(pages(1)) == "/dev/shm"


def test_the_cache_folder_is_the_last_resort(tmp_path, monkeypatch):
    monkeypatch.setenv("MINITENSOR_CACHE", folder := str(tmp_path / "cache"))
    monkeypatch.setattr(spill_folder, "_is_in_memory", lambda candidate: candidate != folder)
    assert folder_of(pages(1)) == folder
    monkeypatch.setattr(spill_folder, "_is_in_memory", lambda candidate: True)
    with pytest.raises(OSError, match=r"no folder on a disk.*'/var/tmp' \(it is in memory\).*set_spill"):
        pages(1)


# Bypassing the cache


def bypasses(backing):
    return bool(fcntl.fcntl(backing._extent.descriptor, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.fixture(params=["as it is", "wants whole pages", "has no O_DIRECT"])
def file_system(request, monkeypatch):
    def strict(move):
        def checked(descriptor, position, span):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT and (position | span.address | span.nbytes) % PAGE:
                fail(errno.EINVAL)
            return move(descriptor, position, span)

        return checked

    if request.param == "wants whole pages":
        monkeypatch.setattr(io, "read_at", strict(io.read_at))
        monkeypatch.setattr(io, "write_at", strict(io.write_at))
    elif request.param == "has no O_DIRECT":
        monkeypatch.setattr(os, "pwritev", lambda *_: fail(errno.EINVAL))


@pytest.mark.parametrize("offset", [0, 1, 512])
def test_any_alignment_bypasses_the_cache_rightly(file_system, offset, monkeypatch):
    monkeypatch.setattr(direct_io, "_BUFFER_BYTES", 2 * PAGE)
    set_spill(page_cache=False)
    memory, written = memoryview(mmap.mmap(-1, 8 * PAGE)), []
    for nbytes in (1, 512, PAGE, PAGE + 1, 5 * PAGE, 6 * PAGE - 1):
        memory[offset : offset + nbytes] = data = os.urandom(nbytes)
        (backing := SpillBacking(nbytes)).write(Span.over(memory).part(offset, nbytes)).wait()
        written.append((backing, data))
    for backing, data in written:
        for start in {0, 3 % len(data), PAGE % len(data)}:
            memory[:] = bytes(len(memory))
            backing.read(Span.over(memory).part(offset, len(data) - start), start).wait()
            assert memory == (bytes(offset) + data[start:]).ljust(len(memory), b"\0")


def test_a_direct_file_that_is_cut_short_is_an_error():
    set_spill(page_cache=False)
    x = flow.ones(5 * PAGE).offload()
    os.ftruncate(x._storage.vm.memory.backing._extent.descriptor, 2 * PAGE)
    with pytest.raises(OSError, match="cut short"):
        x.load()


def test_only_what_the_cache_cannot_hold_bypasses_it(monkeypatch):
    with spill_folder.open_file(None)[0] as stream:
        try:
            fcntl.fcntl(stream, fcntl.F_SETFL, os.O_DIRECT)
        except OSError:
            pytest.skip("this file system has no O_DIRECT")
    monkeypatch.setattr(available, "memory", lambda: 20 * PAGE)
    backings = [pages(4) for _ in range(4)]
    del backings[0]
    assert [bypasses(x) for x in (*backings, pages(4))] == [False, True, True, False]
    spill_file.configure(None, uses_cache=False)
    assert bypasses(pages(1))
