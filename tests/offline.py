"""Compiling for a target in a process with no interpreter: both ends of the exchange with an offline_job.py."""

import json
import os
import subprocess
import sys


def run_python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)


def run_job(script, arch, calls):
    done = run_python(script, arch, json.dumps(calls))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def serve_job(call, describe):
    """Make each of the command line's calls, and print `describe(report, target)` for each distinct kernel."""
    from warpwave.runtime import offline  # Needs Triton.

    with offline.compiling_for(sys.argv[1]) as compiler:
        for arguments in json.loads(sys.argv[2]):
            call(**arguments)
    print(json.dumps([describe(report, compiler.target) for report in compiler.reports()]))
