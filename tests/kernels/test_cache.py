import shutil
import weakref

import pytest

import minitensor as flow
from minitensor_kernels import cache
from minitensor_kernels.cache import Kernel
from tests.support import finish, run_python, start_python

PRODUCT = """
    import sys
    import minitensor as flow
    x = flow.arange(90000.0).view(300, 300) % 3
    print((x @ x).sum().item(), "numba" in sys.modules)
"""
SUM = "import minitensor as flow; print((flow.ones(3) + 1).tolist())"


def listing(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


@pytest.mark.slow
def test_cold_processes_may_race_and_a_warm_one_compiles_nothing(tmp_path):
    racers = [start_python(PRODUCT, env={"MINITENSOR_CACHE": tmp_path}) for _ in range(2)]
    assert [finish(racer)[0].split()[0] for racer in racers] == ["27000000.0"] * 2
    entries = listing(tmp_path)
    assert entries and not any(name.endswith(".draft") for name in entries)
    assert finish(start_python(PRODUCT, env={"MINITENSOR_CACHE": tmp_path})) == ("27000000.0 False\n", "")
    assert listing(tmp_path) == entries


@pytest.mark.slow
def test_damaged_entries_are_compiled_again(tmp_path):
    run_python(SUM, env={"MINITENSOR_CACHE": tmp_path})
    for number, path in enumerate(sorted(tmp_path.iterdir())):
        content = path.read_bytes()
        path.write_bytes([b"", content[:-100], content[:40] + bytes(len(content) - 40)][number % 3])
    assert run_python(SUM, env={"MINITENSOR_CACHE": tmp_path}) == "[2.0, 2.0, 2.0]\n"


def test_nothing_needs_to_be_writable(tmp_path):
    """Not even root can make a folder inside a file. Nor is anything written beside the sources."""
    (tmp_path / "file").touch()
    sources = {path for path in cache._ROOT.rglob("*") if "__pycache__" not in path.parts}
    assert run_python(SUM, env={"MINITENSOR_CACHE": tmp_path / "file" / "cache"}) == "[2.0, 2.0, 2.0]\n"
    assert sources == {path for path in cache._ROOT.rglob("*") if "__pycache__" not in path.parts}


def test_an_error_that_a_compiler_keeps_does_not_keep_the_callers_tensors(tmp_path, monkeypatch, without_gc):
    monkeypatch.setenv("MINITENSOR_CACHE", str(tmp_path))
    kept = []

    def compile_it():
        try:
            raise OSError("no driver")
        except OSError as error:
            kept.append(error)
        return b"code"

    def run_op(tensor):
        assert cache.fetch("entry", compile_it) == b"code"
        return weakref.ref(tensor)

    operand = run_op(flow.empty(3))
    assert kept and operand() is None


@pytest.mark.parametrize(("writable", "advice"), [(True, "later runs load them from"), (False, "set MINITENSOR_CACHE")])
def test_a_long_wait_is_explained_once(tmp_path, monkeypatch, capsys, writable, advice):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MINITENSOR_CACHE", str(tmp_path if writable else tmp_path / "file"))
    monkeypatch.setattr(cache, "_seconds_compiling", 0.0)
    clock = iter(range(100))
    monkeypatch.setattr(cache.time, "perf_counter", lambda: 0.9 * next(clock))
    said = []
    for number in range(5):
        assert cache.fetch(f"entry{number}", lambda: b"code") == b"code"
        said.append(capsys.readouterr().err)
    assert [bool(text) for text in said] == [False, False, True, False, False]
    assert "compiling kernels" in said[2] and advice in said[2]


@pytest.mark.parametrize(
    ("edited", "recompiled"),
    [
        ("cpu/pooling.py", {"cpu.pooling"}),
        ("transcendental.py", {"cpu.pooling", "cpu.pointwise", "cpu.loops.matmul"}),
        ("cpu/loops/panels.py", {"cpu.loops.matmul"}),
        ("cpu/tile.py", {"cpu.tile", "cpu.loops.matmul"}),
        ("emit.py", {"cpu.pooling", "cpu.pointwise", "cpu.tile", "cpu.loops.matmul"}),
    ],
)
def test_an_edit_renames_the_entries_of_the_families_that_import_it(tmp_path, monkeypatch, edited, recompiled):
    families = "cpu.pooling", "cpu.pointwise", "cpu.tile", "cpu.loops.matmul"
    monkeypatch.setattr(cache, "_ROOT", shutil.copytree(cache._ROOT, tmp_path / "kernels"))
    monkeypatch.setattr(cache, "_source", cache._source.__wrapped__)
    monkeypatch.setattr(cache, "source_digest", cache.source_digest.__wrapped__)
    before = [cache.entry_name(Kernel(family, "build"), "cpu.compiler", "target") for family in families]
    with (cache._ROOT / edited).open("a") as file:
        file.write("# edited\n")
    assert {
        f for f in families if cache.entry_name(Kernel(f, "build"), "cpu.compiler", "target") not in before
    } == recompiled
