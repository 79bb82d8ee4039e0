"""The number of processes that tuning and the benchmarks start unasked. The machine is made up."""

import os
import sys

import pytest
import torch

from warpwave.bench import warm
from warpwave.bench.tune import session
from warpwave.runtime import container

GIB = 2**30


@pytest.mark.skipif(sys.platform != "linux", reason="the host's memory is counted on Linux alone")
@pytest.mark.parametrize(
    ("cores", "host", "limits", "gpu", "warming", "tuning"),
    [
        pytest.param(8, 128, [], 78, 7, 7, id="few cores"),
        pytest.param(96, 1024, [], 192, 16, 16, id="a server"),
        pytest.param(32, 16, [], 78, 4, 4, id="little memory"),
        pytest.param(96, 1024, [500, 7], 78, 3, 3, id="a container on that server"),
        pytest.param(32, 128, [], 16, 2, 7, id="a small card"),
        pytest.param(32, 128, [], 1, 0, 1, id="a full card"),
        pytest.param(1, 128, [0], 78, 0, 1, id="nothing to spare"),
    ],
)
def test_the_scarcest_thing_decides(monkeypatch, cores, host, limits, gpu, warming, tuning):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": host * GIB // 4096, "SC_PAGE_SIZE": 4096}.get)
    monkeypatch.setattr(container, "rooms", lambda: [gib * GIB for gib in limits])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (gpu * GIB, 192 * GIB))
    device = torch.device("cuda", 0)
    assert (warm.default_jobs(device), session.default_jobs(device)) == (warming, tuning)


def test_nothing_is_compiled_ahead_for_a_cpu():
    assert warm.default_jobs(torch.device("cpu")) == 0
