import os
from types import SimpleNamespace

import pytest

from jaxq import resources

MB = 10**6
VERSION_2 = {
    "membership": "0::/slurm/job_1/task_0",
    "slurm/job_1/memory.max": 50 * MB,
    "slurm/job_1/memory.stat": f"anon {20 * MB}\nfile {25 * MB}",
    "slurm/job_1/cpu.max": "250000 100000",
    "slurm/job_1/task_0/memory.max": "max",
    "slurm/job_1/task_0/cpu.max": "max 100000",
    "other/memory.max": 1,
}
VERSION_1 = {
    "membership": "4:memory:/slurm/job_1\n2:cpu,cpuacct:/docker/outside\n1:name=systemd:/",
    "memory/memory.limit_in_bytes": 9223372036854771712,
    "memory/slurm/job_1/memory.limit_in_bytes": 50 * MB,
    "memory/slurm/job_1/memory.stat": f"rss 0\ntotal_rss {20 * MB}",
    "cpu,cpuacct/cpu.cfs_quota_us": 250000,  # A container sees its own group as the root.
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.fixture
def cgroup_root(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_read_limits", resources._read_limits.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    return tmp_path


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1], ids=["v2", "v1"])
def test_limits_of_ancestor_cgroups_apply(cgroup_root, files):
    assert resources.count_cores() == 64
    assert resources.get_free_host_bytes() > 30 * MB
    for name, content in files.items():
        (cgroup_root / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroup_root / name).write_text(f"{content}\n")
    assert (resources.count_cores(), resources.get_free_host_bytes()) == (3, 30 * MB)


@pytest.mark.parametrize("stats", [None, {"bytes_in_use": 0}, {"bytes_limit": -1}])
def test_a_gpu_without_statistics_is_not_sized_from_the_host(stats, monkeypatch):
    monkeypatch.setattr(resources, "get_free_host_bytes", lambda: 10**12)
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    assert resources.get_free_device_bytes(gpu) == 2**32
