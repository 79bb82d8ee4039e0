"""Real processes, over gloo. One set of four goes through all the checks of a job, which are in ranks_job.py."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from filelock import FileLock

from tests.attn.parallel import ranks_job
from tests.conftest import EMULATING, HAS_HOPPER, HAS_TRITON

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does"),
    pytest.mark.skipif(EMULATING, reason="runs in processes of its own, which do not emulate"),
]
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A function that returns a job's folder. It runs the job unless some worker of pytest-xdist has."""
    base = tmp_path_factory.getbasetemp()

    def folder_of(job):
        folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"ranks-{job}"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        ranks = [str(rank) for rank in range(ranks_job.RANKS)]
        starts = [[rank] for rank in ranks]
        if job not in ranks_job.GPU_JOBS:
            starts = [ranks]  # One process forks the others, which share its imports. CUDA does not survive that.
            environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                folder.mkdir()
                with (folder / "log").open("w") as log:
                    command = [sys.executable, ranks_job.__file__, folder, job]
                    start = partial(subprocess.Popen, env=environment, stdout=log, stderr=log)
                    for process in [start([*command, *some]) for some in starts]:
                        process.wait()
        return folder

    return folder_of


def assert_passed(folder, name):
    reports = [dict(map(json.loads, path.read_text().splitlines())) for path in sorted(folder.glob("*.jsonl"))]
    log = (folder / "log").read_text()
    assert len(reports) == ranks_job.RANKS, log
    found = [report.get(name, f"never finished:\n{log}") for report in reports]
    if any(found):
        pytest.fail("\n".join(f"rank {rank}: {failure}" for rank, failure in enumerate(found) if failure), False)


@pytest.mark.parametrize("name", ranks_job.JOBS["reference"])
def test_on_the_cpu(finished, name):
    assert_passed(finished("reference"), name)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("name", ranks_job.JOBS["interpreter"])
def test_with_interpreted_kernels(finished, name):
    assert_passed(finished("interpreter"), name)


@needs_triton
@pytest.mark.gpu
@pytest.mark.parametrize(("job", "name"), [(job, name) for job in ranks_job.GPU_JOBS for name in ranks_job.JOBS[job]])
def test_sharing_one_gpu(finished, job, name):
    jobs = ranks_job.GPU_JOBS if HAS_HOPPER else ["portable"]
    if job not in jobs:
        pytest.skip("the hopper backend needs an H100 or H200")
    with ThreadPoolExecutor() as pool:  # Most of their time is the compiler's, so they run side by side.
        folders = dict(zip(jobs, pool.map(finished, jobs), strict=True))
    assert_passed(folders[job], name)
