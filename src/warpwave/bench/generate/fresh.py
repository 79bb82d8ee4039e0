"""Loading and the first tokens, timed in new processes: one with an empty kernel cache, and the next with it filled."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from warpwave.bench.generate.serving import serve
from warpwave.bench.generate.subject import Subject, Work, release

CACHES = ("cold", "warm")
TOKENS = 3  # The second runs a step for the first time, and the third needs its graph.
# With our own search path. `-m` would put the current folder on it, which may be a checkpoint's.
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class Start(NamedTuple):
    load: float
    times: list[float]  # from the end of loading to each token
    token: int  # the first


def starts(work: Work) -> Iterator[tuple[str, Start]]:
    release()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="warpwave-"))
        environment = os.environ | {"TRITON_CACHE_DIR": folder}
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        children = {}
        for cache in CACHES:  # They import side by side, and then each waits for its job.
            child = subprocess.Popen([sys.executable, "-c", _CHILD, *sys.path], env=environment, text=True, **pipes)
            children[cache] = stack.enter_context(child)
            stack.callback(child.kill)
        for cache, child in children.items():
            out, errors = child.communicate(job_of(work))
            if child.returncode:
                last = errors.strip().rpartition("\n")[2]
                raise RuntimeError(f"the process with the {cache} cache ended with status {child.returncode}: {last}")
            yield cache, Start(*json.loads(out.splitlines()[-1]))


def job_of(work: Work) -> str:
    subject = work.subject
    keywords = {**subject.keywords, "context": work.layout.context}
    return json.dumps([subject.name, subject.settings, keywords, work.prompts(1)[0]], default=str)


def measure(job: str) -> Start:
    name, settings, keywords, prompt = json.loads(job)
    begun = time.perf_counter()
    engine = Subject(name, settings, keywords).build()
    for stage in engine.network.stages:
        if stage.device.type == "cuda":
            torch.cuda.synchronize(stage.device)
    load = time.perf_counter() - begun
    requests, times = serve(engine, [prompt], TOKENS)
    return Start(load, times, requests[0].tokens[len(prompt)])


def main() -> None:
    print(json.dumps(measure(sys.stdin.read())))
