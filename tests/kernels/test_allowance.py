import pytest

from minitensor_kernels.cpu import allowance


@pytest.mark.parametrize(
    ("text", "count"), [("3", 3), ("4,2", 4), (" 12 , 1 ", 12), ("+2", 2), ("", None), ("0", None), ("many", None)]
)
def test_the_forms_of_omp_num_threads(text, count, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert allowance.requested_threads() == count


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(membership, files, cores, tmp_path, monkeypatch):
    for name, text in {"memberships": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(allowance, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(allowance, "_CGROUPS", tmp_path)
    monkeypatch.setattr(allowance, "open_cores", lambda: set(range(64)))
    assert allowance.usable_cores() == cores
