import resource

import pytest

import minitensor as flow
from minitensor.memory import available
from minitensor.vm import runtime

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def system(tmp_path, monkeypatch):
    def lay_out(membership, files):
        files = {"meminfo": "MemFree: 5 kB\nMemAvailable:   16777216 kB", "self/cgroup": membership, **files}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(available, "_PROC", tmp_path)
    monkeypatch.setattr(available, "_CGROUPS", tmp_path)
    return lay_out


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.max": "max", "memory.current": 5}, 16 * GIB),
        ("0::/", {"memory.max": 900, "memory.high": 800, "memory.current": 500}, 300),
        ("0::/", {"memory.max": 900, "memory.current": 950}, 0),
        (
            "0::/pod/box",
            {
                "pod/memory.max": 1000,
                "pod/memory.current": 900,
                "pod/memory.stat": "anon 300\nfile 600\nshmem 100\ninactive_file 300\nactive_file 200",
                "pod/box/memory.max": 2000,
                "pod/box/memory.current": 100,
            },
            600,
        ),
        (
            "5:cpu:/other\n4:memory:/docker/1\n0::/",
            {
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 700,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\ntotal_active_file 100",
                "memory/other/memory.limit_in_bytes": 1,
            },
            600,
        ),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 16 * GIB),
        ("4:memory:/", {"memory/memory.stat": "hierarchical_memory_limit 77"}, 77),
    ],
)
def test_the_tightest_limit_counts_and_the_page_cache_is_free(system, membership, files, free):
    system(membership, files)
    assert available.memory() == free


@pytest.mark.parametrize(("free", "budget"), [(8 * GIB, 7 * GIB), (GIB, 768 * MIB), (100 * MIB, 50 * MIB), (-MIB, 0)])
def test_the_cpu_leaves_a_margin_below_a_limit_on_addresses(system, monkeypatch, free, budget):
    system("", {"self/status": "Name:\tpython\nVmSize:\t 1048576 kB"})
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (GIB + free, resource.RLIM_INFINITY))
    assert runtime.plain_executor(flow.device("cpu")).free_bytes() == budget


def test_a_gpu_leaves_a_margin_below_what_it_has_free(emulate):
    gpu = emulate(total_memory=8 * GIB).gpu(0)
    executor = runtime.plain_executor(flow.device("cuda", 0))
    gpu.allocate(8 * MIB)
    assert executor.free_bytes() == pytest.approx(7 * GIB - 7 * MIB, abs=1024)
