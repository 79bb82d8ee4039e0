"""The process in which conftest.py runs the tests that compile. Nothing here may import Triton before `start`."""

import importlib
import os
import traceback

import pytest
import torch


def start():
    del os.environ["TRITON_INTERPRET"]
    torch.set_num_threads(1)


def run(module, name, arguments):
    """(outcome, text)"""
    torch.manual_seed(0)
    try:
        getattr(importlib.import_module(module), name)(**arguments)
    except pytest.skip.Exception as skipped:
        return "skipped", skipped.msg
    except (Exception, pytest.fail.Exception):
        return "failed", traceback.format_exc()
    return "passed", ""
