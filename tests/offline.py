"""Compiling for a target in a process with no interpreter: both ends of the exchange with an offline_job.py."""

import json
import os
import subprocess
import sys


def run_job(script, arch, calls):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, script, arch, json.dumps(calls)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def serve_job(call, describe):
    """Make each of the command line's calls, and print `describe(report, target)` for each distinct kernel."""
    from warpwave.runtime import offline  # Needs Triton.

    with offline.compiling_for(sys.argv[1]) as compiler:
        for arguments in json.loads(sys.argv[2]):
            call(**arguments)
    compiler.kernels = list({id(kernel): kernel for kernel in compiler.kernels}.values())
    print(json.dumps([describe(report, compiler.target) for report in compiler.reports()]))
