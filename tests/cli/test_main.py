import re

import pytest
import torch

import warpwave
from warpwave.cli import finetune
from warpwave.cli.main import COMMANDS, main


@pytest.fixture
def failing(monkeypatch):
    """Runs a command that raises the given error, and returns the exit status."""

    def failing(error):
        def run(_args):
            raise error

        monkeypatch.setattr(finetune, "run", run)
        return main(["finetune"])

    return failing


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert stop.value.code == 0
    assert capsys.readouterr().out == f"warpwave {warpwave.__version__}\n"


def test_no_command_lists_the_commands(capsys):
    assert main([]) == 2
    listing = capsys.readouterr().err
    assert all(re.search(rf"\n    {name}\s", listing) for name in COMMANDS)


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (ValueError("two\n  lines"), "two lines"),
        (NotImplementedError("not served"), "not served"),
        (MemoryError(), "MemoryError"),
        (FloatingPointError("not finite"), "not finite"),
        (torch.OutOfMemoryError("paragraphs"), "the GPU ran out of memory"),
        (PermissionError(13, "Permission denied", "out.json"), "out.json: Permission denied"),
        (
            ModuleNotFoundError(name="matplotlib.pyplot"),
            "matplotlib is not installed; install warpwave with its 'bench' extra "
            "(in a checkout: pip install '.[bench]')",
        ),
    ],
)
def test_bad_input_becomes_one_line(failing, error, line, capsys):
    assert failing(error) == 1
    assert capsys.readouterr() == ("", f"warpwave finetune: error: {line}\n")


def test_ctrl_c_is_quiet(failing, capsys):
    assert failing(KeyboardInterrupt()) == 130
    assert capsys.readouterr() == ("", "")


def test_our_own_bugs_keep_their_traceback(failing):
    with pytest.raises(KeyError):
        failing(KeyError("bug"))
    with pytest.raises(RuntimeError):
        failing(RuntimeError("bug"))


def test_a_traceback_can_be_asked_for(failing, monkeypatch):
    monkeypatch.setenv("WARPWAVE_TRACEBACK", "1")
    with pytest.raises(ValueError, match="cause"):
        failing(ValueError("cause"))
