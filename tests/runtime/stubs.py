"""Standing in for a GPU's runtime, beneath Triton's real launcher."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch


def build(source, library, *flags):
    """Compile a C file of this folder to `library`."""
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler, as Triton's launcher does")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, Path(__file__).with_name(source), "-o", library], check=True)
    return library


def pretend_to_have_a_gpu(stream=0):
    """For the rest of the process, torch says that GPU 0 and `stream` are the current ones."""
    torch.cuda.current_device = torch._C._cuda_getDevice = lambda: 0
    torch.cuda.set_device = lambda index: None
    torch._C._cuda_getCurrentRawStream = lambda index: stream
