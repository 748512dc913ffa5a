import os

import pytest

from tuner.core.cores import usable_cores

VERSION_1 = "4:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n0::/"


def version_1(quota_us):
    return {"cpu/cpu.cfs_quota_us": f"{quota_us}\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/a:b", {"pod/cpu.max": "200000 50000", "pod/a:b/cpu.max": "800000 100000"}, 4),
        (VERSION_1, version_1(200000), 2),
        (VERSION_1, version_1(-1), 64),
        (None, {}, 64),
    ],
)
def test_a_quota_limits_the_cores(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
