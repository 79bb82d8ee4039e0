"""Real processes, over gloo. One set of four serves every test here: the checks themselves are in ranks_job.py."""

import json
import os
import subprocess
import sys

import pytest
from filelock import FileLock

from tests.attn.parallel import ranks_job
from tests.conftest import EMULATING, HAS_GPU, HAS_HOPPER, HAS_TRITON

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does"),
    pytest.mark.skipif(EMULATING, reason="runs in processes of its own, which do not emulate"),
]


@pytest.fixture(scope="module")
def assert_passed(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"  # The workers share one run.
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            backends = ["reference", *["portable"] * HAS_TRITON, *["hopper"] * HAS_HOPPER]
            command = [sys.executable, ranks_job.__file__, folder, "cuda" if HAS_GPU else "cpu", *backends]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            with (folder / "log").open("w") as log:
                subprocess.run(command, env=environment, stdout=log, stderr=log, check=False)
    reports = [dict(map(json.loads, path.read_text().splitlines())) for path in sorted(folder.glob("*.jsonl"))]
    log = (folder / "log").read_text()
    assert len(reports) == ranks_job.RANKS, log

    def passed(name):
        found = [report.get(name, f"never finished:\n{log}") for report in reports]
        assert not any(found), "\n".join(f"rank {rank}: {failure}" for rank, failure in enumerate(found) if failure)

    return passed


@pytest.mark.parametrize("case", ranks_job.KERNEL_CASES)
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_ring_meets_the_accuracy_rule(assert_passed, backend, ranks, case):
    assert_passed(f"{backend}, {ranks} ranks, {case}")


def test_a_group_of_one_meets_it_too(assert_passed, backend):
    assert_passed(f"{backend}, 1 rank")


@pytest.mark.parametrize("name", ranks_job.CHECKS)
def test_on_every_rank(assert_passed, name):
    assert_passed(name)
