"""Run by test_ahead.py: first calls through our GPU queue and Triton's real CUDA driver, over cuda_stub.c."""

import ctypes
import json
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl
from triton import knobs
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import code_generator
from triton.runtime import driver

import warpwave as ww
from tests.runtime import stubs
from warpwave.attn.training import Training
from warpwave.runtime import ahead, queues, versions
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target

CPU = torch.device("cpu")
made = []


def watch(work):
    """The kernels that `work` compiled in threads and by itself, and how many launches reached the driver."""
    launches = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "launches")
    made.clear()
    launches.value = 0
    work()
    early, late = (sorted(name for name, main in made if main == wanted) for wanted in (False, True))
    return {"ahead": early, "late": late, "launches": launches.value}


def attention(dim, packed=False, **options):
    """A first forward, its backward, and both again at another length."""
    outs, rehearsals, rehearse = [], [], Training._rehearse
    Training._rehearse = lambda *args: rehearsals.append(rehearse(*args))

    def forward(length):
        shape = (2 * length,) if packed else (2, length)
        q, k = (torch.ones(*shape, heads, dim, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2))
        if packed:
            options.update(layout="thd", seqs=ww.Sequences(torch.tensor([0, 7, 2 * length], dtype=torch.int32)))
            options.update(sinks=torch.ones(4, requires_grad=True), mask=lambda b, h, i, j: (i + j) % 3 < 2)
        outs.append(ww.attention(q, k, k, causal=True, **options))

    def backward():
        outs[-1].backward(torch.ones_like(outs[-1]))

    steps = [watch(lambda: forward(200)), watch(backward), watch(lambda: (forward(333), backward()))]
    return {"steps": steps, "rehearsals": len(rehearsals)}


def boxes():
    """The widths of the boxes that a forward gives the driver: by our launcher, and by Triton's under a hook."""
    widths, found = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "widths"), []
    q, v = (torch.ones(1, 200, 2, dim, dtype=torch.float16, requires_grad=True) for dim in (72, 40))
    for _ in range(2):
        widths.value = 0
        ww.attention(q, q, v, backend="hopper")
        found.append([8 * n for n in range(31) if widths.value >> n & 1])
        knobs.runtime.launch_enter_hook.add(lambda metadata: None)
    return found


def inference():
    x = torch.ones(1, 200, 2, 16, dtype=torch.float16, requires_grad=True)
    with torch.no_grad():
        return watch(lambda: ww.attention(x, x, x, backend="portable"))


@triton.jit
def fill(x, VALUE: tl.constexpr):
    tl.static_assert(VALUE > 0, "the value must be positive")
    tl.store(x, VALUE)


def with_a_fault():
    """One of three kernels cannot be compiled, and the caller has a mode of Triton's of its own."""
    queue, x = queues.queue_of(CPU), torch.ones(1)

    def launch(on, *values):
        for value in values:
            on.bind(Launch(fill, 1, (), value, {}))(0, x)

    filters, threads = list(warnings.filters), threading.active_count()
    with ThreadPoolExecutor(1) as own, triton.AsyncCompileMode(own):
        steps = [watch(lambda: queues.compile_ahead(queue, "fill", lambda on: launch(on, 1, -1, 2)))]
    as_it_was = (filters, threads) == (warnings.filters, threading.active_count())
    steps.append(watch(lambda: launch(queue, 1, 2)))
    try:
        launch(queue, -1)
    except triton.CompilationError as error:
        return {"steps": steps, "as_it_was": as_it_was, "error": str(error)}


def front_ends():
    """For each of three kernels, how many front ends were running as its own ended."""
    running, counts, read = [], [], code_generator.ast_to_ttir

    def slowly(*args, **kwargs):
        running.append(None)
        time.sleep(0.3)
        module = read(*args, **kwargs)
        counts.append(len(running))
        running.pop()
        return module

    def launch(on):
        for value in (1, 2, 3):
            on.bind(Launch(fill, 1, (), value, {}))(0, torch.ones(1))

    code_generator.ast_to_ttir, knobs.compilation.always_compile = slowly, True
    queues.compile_ahead(queues.queue_of(CPU), "fill", launch)
    return counts


def with_a_passing_fault(interrupted):
    """The disk is full, or the user presses Ctrl-C, while a kernel is compiled ahead. It is launched afterwards."""
    queue, note, raised = queues.queue_of(CPU), knobs.compilation.listener, False

    def fault(**event):
        if not interrupted:
            raise OSError("No space left on device")
        time.sleep(0.5)  # Until the main thread waits for this one.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.5)

    def launch(on):
        on.bind(Launch(fill, 1, (), 1, {}))(0, torch.ones(1))

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits SIG_IGN.
    knobs.compilation.listener = fault
    try:
        queues.compile_ahead(queue, "fill", launch)
    except KeyboardInterrupt:
        raised = True
    knobs.compilation.listener = note
    return {"raised": raised, "then": watch(lambda: launch(queue))}


def interrupted_with_a_backlog():
    """How many kernels compile, of three for each thread, when Ctrl-C comes during the first of them."""
    compiled, lock, heard = [], threading.Lock(), threading.Event()

    def interrupt(src, **event):
        compiled.append(src.name)
        if lock.acquire(blocking=False):
            # Python misses a signal that comes just as it starts to wait, so the key is pressed until it is heard.
            while not heard.wait(0.2):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        heard.wait()
        time.sleep(1)

    def hear(*_):
        if not heard.is_set():
            heard.set()
            raise KeyboardInterrupt

    def launch(on):
        for value in range(1, 3 * ahead.THREADS + 1):
            on.bind(Launch(fill, 1, (), value, {}))(0, torch.ones(1))

    signal.signal(signal.SIGINT, hear)
    knobs.compilation.listener = interrupt
    try:
        queues.compile_ahead(queues.queue_of(CPU), "fill", launch)
    except KeyboardInterrupt:
        return {"compiled": len(compiled), "threads": ahead.THREADS}


def filters_while_compiling():
    """Whether another thread would find the warning filters as they were, once the front end is done."""
    filters, same = list(warnings.filters), []
    knobs.compilation.listener = lambda **event: same.append(warnings.filters == filters)
    queues.compile_ahead(queues.queue_of(CPU), "fill", lambda on: on.bind(Launch(fill, 1, (), 1, {}))(0, torch.ones(1)))
    return same


def main(name, arguments):
    stubs.pretend_to_have_a_gpu()
    torch.cuda.get_device_capability = lambda index: (9, 0)
    driver.set_active(CudaDriver())
    main_thread = threading.main_thread()
    knobs.compilation.listener = lambda src, **_: made.append((src.name, threading.current_thread() is main_thread))
    card = queues._Gpu(Target("nvidia", "sm90", "H100", units=132, triton=versions.installed()), 0)
    with queues.standing_in(CPU, card):
        print(json.dumps(globals()[name](**arguments)))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
