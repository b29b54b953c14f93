"""Paths, file objects, atomic replacement and `map_location`."""

import errno
import gzip
import io
import os
import resource
import signal
import stat

import pytest

import minitensor as flow
from minitensor.serialization.sink import Sink
from tests.serialization.support import fingerprint, saved
from tests.support import start_python


@pytest.fixture
def previous(tmp_path):
    """A file that was saved earlier, alone in its folder."""
    flow.save({"epoch": 1}, path := tmp_path / "checkpoint")
    return path


def assert_untouched(path):
    assert flow.load(path) == {"epoch": 1}
    assert list(path.parent.iterdir()) == [path]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    "name", ["model.pt", "modèle 1", "x" * 255, "\udcff"], ids=["plain", "accent", "long", "bytes"]
)
def test_relative_paths_of_any_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    os.mkdir(name)
    flow.save([1], os.path.join(name, name))
    assert flow.load(tmp_path / name / name) == [1]
    assert os.listdir(name) == [name]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_a_new_file_follows_the_umask(tmp_path, umask, mode):
    old = os.umask(umask)
    try:
        flow.save(1, tmp_path / "new")
    finally:
        os.umask(old)
    assert mode_of(tmp_path / "new") == mode


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_an_existing_file_keeps_its_mode(previous, mode):
    previous.chmod(mode)
    flow.save(2, previous)
    assert (flow.load(previous), mode_of(previous)) == (2, mode)


def test_a_file_that_may_not_be_written_is_not_replaced(previous, monkeypatch):
    previous.chmod(0o444)
    if os.geteuid() == 0:  # root may write anything
        monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(PermissionError, match="checkpoint"):
        flow.save(2, previous)
    assert_untouched(previous)


@pytest.mark.parametrize("target", ["checkpoint", "not there yet"])
def test_a_symlink_stays_and_its_target_is_replaced(previous, target):
    (link := previous.with_name("latest")).symlink_to(target)
    flow.save(2, link)
    assert link.is_symlink() and flow.load(previous.with_name(target)) == 2


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as other_end:
        flow.save([1], pipe)
        with pytest.raises(flow.serialization.LoadError, match="cannot seek"):
            flow.load(other_end)
        assert flow.load(io.BytesIO(other_end.read())) == [1]
    assert pipe.is_fifo()


def test_bad_paths_are_the_usual_errors(tmp_path):
    missing = tmp_path / "missing" / "file"
    for action in (flow.load, lambda path: flow.save(1, path)):
        with pytest.raises(FileNotFoundError) as caught:
            action(missing)
        assert caught.value.filename == str(missing)
        with pytest.raises(IsADirectoryError):
            action(tmp_path)
    with pytest.raises(OSError, match="missing/"):
        flow.save(1, f"{missing.parent}/")
    assert not list(tmp_path.iterdir())


def test_the_data_is_synced_before_the_rename_and_the_folder_after(previous, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append((os.fstat(fd).st_ino, flow.load(previous))))
    flow.save(2, previous)
    assert seen == [(previous.stat().st_ino, {"epoch": 1}), (previous.parent.stat().st_ino, 2)]


def test_a_disk_that_fills_leaves_the_previous_file(previous):
    value, old = flow.zeros(100_000), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, old[1]))  # the write fails part way, as on a full disk
    try:
        with pytest.raises(OSError) as caught:
            flow.save(value, previous)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(previous))
    assert_untouched(previous)


@pytest.mark.parametrize("step", [(Sink, "write"), (os, "fsync"), (os, "replace")], ids=lambda s: s[1])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=repr)
def test_an_error_at_any_step_leaves_the_previous_file_and_no_other(previous, monkeypatch, step, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(*step, fail)
    with pytest.raises(type(error)):
        flow.save(2, previous)
    assert_untouched(previous)


def test_a_process_killed_in_mid_write_leaves_the_previous_file(previous):
    code = """
        import resource, signal, sys
        import minitensor as flow
        value = flow.empty(100_000)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the system ends the process when a file reaches the limit
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        flow.save(value, sys.argv[1])
    """
    process = start_python(code, previous)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == -signal.SIGXFSZ, errors
    assert len(list(previous.parent.iterdir())) > 1, "the save had not begun"
    assert flow.load(previous) == {"epoch": 1}


def test_a_tensor_that_changes_during_a_save_leaves_the_previous_file(previous, monkeypatch):
    weight, write = flow.zeros(4), Sink.write
    monkeypatch.setattr(Sink, "write", lambda *arguments: (weight.fill_(1), write(*arguments)))
    with pytest.raises(RuntimeError, match="tensor 'w' changed while it was being saved"):
        flow.save({"w": weight}, previous)
    assert_untouched(previous)


def test_objects_follow_one_another_in_a_stream():
    values = [{"a": flow.randn(3)}, flow.randn(1_200_000), None]
    stream = io.BytesIO()
    stream.write(b"prefix")
    for value in values:
        flow.save(value, stream)
    stream.seek(6)
    assert fingerprint([flow.load(stream) for _ in values]) == fingerprint(values)
    assert stream.read() == b""


def test_a_compressed_stream(tmp_path):
    value = {"a": flow.randn(300)}
    with gzip.open(tmp_path / "file.gz", "wb") as stream:
        flow.save(value, stream)
    with gzip.open(tmp_path / "file.gz") as stream:
        assert fingerprint(flow.load(stream)) == fingerprint(value)


class Trickle(io.BytesIO):
    def write(self, data):
        return super().write(data[:7])

    def readinto(self, memory):
        return super().readinto(memory[:7])


def test_a_stream_that_moves_a_few_bytes_at_a_time():
    flow.save(value := flow.randn(20), stream := Trickle())
    stream.seek(0)
    assert fingerprint(flow.load(stream)) == fingerprint(value)


def test_a_stream_that_would_block_is_an_error_and_not_a_short_file():
    out, into = os.pipe()
    os.set_blocking(into, False)
    with open(out, "rb"), open(into, "wb", buffering=0) as stream, pytest.raises(OSError, match="no more bytes"):
        flow.save(flow.zeros(500_000), stream)


@pytest.mark.parametrize("f", [io.StringIO(), 3, None, b"bytes"], ids=lambda f: type(f).__name__)
def test_what_is_neither_path_nor_binary_file_is_refused(f):
    with pytest.raises(TypeError, match="save: f must be a path or a binary file object"):
        flow.save(1, f)
    with pytest.raises(TypeError, match="load: f must be a path or a binary file object"):
        flow.load(f)


@pytest.mark.parametrize("weights_only", [None, False, True])
@pytest.mark.parametrize(
    "map_location", ["cpu", flow.device("cpu"), {"cuda:0": "cpu"}, {"cpu": "cpu"}, lambda storage, location: None]
)
def test_map_location_and_weights_only_are_accepted(map_location, weights_only):
    loaded = flow.load(io.BytesIO(saved(flow.ones(2))), map_location, weights_only=weights_only)
    assert (loaded.tolist(), loaded.device) == ([1, 1], flow.device("cpu"))


def test_a_map_location_function_chooses_each_storage():
    weight, other, calls = flow.ones(2), flow.tensor([5.0, 6.0]), []

    def choose(storage, location):
        calls.append((storage.nbytes(), location))
        return other.untyped_storage()

    loaded = flow.load(io.BytesIO(saved([weight, weight[1:]])), choose)
    assert calls == [(8, "cpu")]
    assert [tensor.tolist() for tensor in loaded] == [[5, 6], [6]]


@pytest.mark.parametrize(
    ("map_location", "error"),
    [
        ("nowhere", RuntimeError),
        ({"cpu": "nowhere"}, RuntimeError),
        (1.5, TypeError),
        (lambda storage, location: "cpu", TypeError),
        (lambda storage, location: flow.ones(1).untyped_storage(), TypeError),
    ],
)
def test_a_bad_map_location_is_refused(map_location, error):
    with pytest.raises(error, match="load: map_location"):
        flow.load(io.BytesIO(saved(flow.ones(2))), map_location)


@pytest.mark.parametrize("save", [flow.save, flow.serialization.save_for_pytorch])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_threads_read_and_check_a_large_tensor_in_parts(save, count, threads, tmp_path):
    threads(count)
    saved, path = {"large": flow.arange(1_100_001), "after": flow.ones(3, dtype=flow.int8)}, tmp_path / "file"
    save(saved, path)
    assert all(map(flow.equal, flow.load(path).values(), saved.values()))
    with open(path, "rb+") as file:
        file.seek(7_000_001), file.write(b"\xff\xff")
    with pytest.raises(flow.serialization.LoadError, match="do not match their checksum"):
        flow.load(path)


@pytest.mark.parametrize("save", [flow.save, flow.serialization.save_for_pytorch])
@pytest.mark.parametrize("most", [7, None])
def test_a_stream_that_takes_a_part_or_gives_no_count(save, most):
    taken = io.BytesIO()

    class Stream:
        def write(self, data):
            count = taken.write(data[:most])
            return most and count

    save(flow.arange(9), Stream())
    assert flow.load(io.BytesIO(taken.getvalue())).tolist() == [*range(9)]
