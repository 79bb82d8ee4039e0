"""The free memory of a CPU is what a container's limit leaves. The kernel's files are made up here."""

import types

import pytest
import torch

import warpwave as ww
from warpwave.llm import placement
from warpwave.runtime import container

MIB, MACHINE = 2**20, 2**40


def second(limit, used=0, cached=0):
    stat = f"anon 1\nactive_file {cached * MIB // 4}\ninactive_file {3 * cached * MIB // 4}\n"
    return {"memory.max": limit * MIB if limit else "max", "memory.current": used * MIB, "memory.stat": stat}


def first(limit, used=0, cached=0):
    stat = f"inactive_file 0\ntotal_active_file {cached * MIB // 4}\ntotal_inactive_file {3 * cached * MIB // 4}\n"
    limit = limit * MIB if limit else 2**63 - 4096
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used * MIB, "memory.stat": stat}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "PROCESS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=MACHINE))

    def confine(own, shown, groups):
        kind = "cgroup2 cgroup2 rw" if own.startswith("0::") else "cgroup cgroup rw,memory"
        (tmp_path / "cgroup").write_text(f"9:pids:/other\n{own}\n")
        mounts = f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:9 {shown} {tmp_path / 'fs'} rw shared:4 - {kind}\n"
        (tmp_path / "mountinfo").write_text(mounts)
        for group, files in groups.items():
            (folder := tmp_path / "fs" / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (folder / name).write_text(f"{content}\n")

    return confine


@pytest.mark.parametrize(
    ("own", "shown", "groups", "mib"),
    [
        pytest.param("0::/", "/", {"": second(900, 300)}, 600, id="docker"),
        pytest.param("0::/", "/", {"": second(900, 890, 800)}, 810, id="files that were read"),
        pytest.param("0::/", "/", {"": second(900, 950)}, 0, id="over the limit"),
        pytest.param("0::/job/step", "/", {"job": second(500, 400), "job/step": second(900, 1)}, 100, id="slurm"),
        pytest.param("0::/user", "/", {"user": second(None, 5)}, None, id="no limit"),
        pytest.param("0::/../other", "/", {"": second(900)}, None, id="outside the namespace"),
        pytest.param("4:memory:/docker/a:b", "/docker/a:b", {"": first(900, 500, 200)}, 600, id="version 1"),
        pytest.param("4:cpu,memory:/job", "/", {"": first(None, 700), "job": first(900, 300)}, 600, id="on a host"),
        pytest.param("4:memory:/", "/", {"": first(None, 700)}, None, id="no limit in version 1"),
    ],
)
def test_the_tightest_limit_counts(confine, own, shown, groups, mib):
    confine(own, shown, groups)
    assert placement.free_bytes(torch.device("cpu")) == (MACHINE if mib is None else mib * MIB)


def test_a_system_with_no_control_groups_has_the_machines_memory(confine):
    assert placement.free_bytes(torch.device("cpu")) == MACHINE


@pytest.mark.parametrize("where", [{"device": "cpu"}, {"gpu_split": "cpu=64"}])
def test_a_model_past_the_limit_is_refused_and_not_killed(confine, floats, where):
    confine("0::/", "/", {"": second(900, 900)})
    with pytest.raises(MemoryError, match=r"0\.00 MiB"):
        ww.load(floats.folder, **where)
