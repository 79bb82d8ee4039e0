"""Checkpoints. The model is a GPT-2, whose dropout makes a run depend on the random generators' state."""

import json
import math
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.conftest import HAS_GPU
from tests.llm.tiny import save_model, sentences
from tests.llm.training.runs import RESULTS, finished, results, signal_at, train
from warpwave.llm.settings import Settings
from warpwave.llm.training import checkpoint, pretrained, stopping
from warpwave.llm.training.output import CHECKPOINT
from warpwave.llm.training.trainer import Trainer

DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.fixture(autouse=True, scope="module")
def usual_signals():
    """A shell that starts the tests in the background has them ignore Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    return train(model, tmp_path_factory.mktemp("unbroken"), DEVICE, save_every=2)


@pytest.fixture(scope="module")
def stopped_once(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.raises(KeyboardInterrupt):
        train(model, folder, DEVICE, save_every=2, on_step=signal_at(2))
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """The folder of a run that Ctrl-C stopped after step 3."""
    return shutil.copytree(stopped_once, tmp_path / "stopped")


def names(folder):
    return {path.name for path in folder.iterdir()}


def assert_resumes(model, folder, unbroken, first):
    steps, lines = [], []
    torch.manual_seed(123)
    report = train(model, folder, DEVICE, resume=True, say=lines.append, on_step=lambda step, *_: steps.append(step))
    assert lines[-1] == f"resumed        after step {first - 1}"
    assert steps == list(range(first, 6))
    for name in ("losses", "loss_before", "loss_after", "backend"):
        assert getattr(report, name) == getattr(unbroken, name)
    assert report.tokens_per_second > 0
    assert results(folder) == results(unbroken.output)
    assert names(folder) - {"adapter_losses.png"} == {*RESULTS}


def test_ctrl_c_saves_the_step_in_hand_and_the_run_resumes_to_the_same_bits(model, stopped, unbroken):
    assert names(stopped) == {CHECKPOINT}
    assert_resumes(model, stopped, unbroken, first=4)
    assert not torch.are_deterministic_algorithms_enabled()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_sigterm_does_too_even_in_the_last_step(model, stopped, unbroken):
    lines = []
    with pytest.raises(SystemExit, match="143"):
        train(model, stopped, DEVICE, resume=True, say=lines.append, on_step=signal_at(4, signal.SIGTERM))
    assert lines[-2:] == ["resumed        after step 3", "stopped        after step 5 of 5; add --resume to go on"]
    assert checkpoint.read(stopped / CHECKPOINT).save_every == 2
    assert_resumes(model, stopped, unbroken, first=6)


KILLED = """
import os, shutil, signal, sys
from pathlib import Path
from tests.llm.training.runs import train

model, folder, device = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
saves = 0

def half_written(descriptor):
    global saves
    saves += 1
    if saves == 1:  # What a kill at this moment would leave.
        shutil.copytree(folder, folder.with_name("first"))
    else:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

train(model, folder, device, save_every=2, on_step=lambda *_: setattr(os, "fsync", half_written))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_run_killed_in_the_middle_of_a_save_resumes_to_the_same_bits(model, tmp_path, unbroken):
    status, _, err = finished("-c", KILLED, model, tmp_path / "second", DEVICE, device=DEVICE)
    assert status == -signal.SIGKILL, err
    assert len(names(tmp_path / "second") - {CHECKPOINT}) == len(names(tmp_path / "first")) == 1
    assert_resumes(model, tmp_path / "second", unbroken, first=3)
    assert_resumes(model, tmp_path / "first", unbroken, first=1)


@pytest.mark.gpu
def test_rows_of_many_tiles_resume_to_the_same_bits(tmp_path):
    """Here several programs add to one tile of attention's gradient, in any order unless they are told otherwise."""
    model = save_model(tmp_path / "model", hidden_size=256, max_position_embeddings=2048)
    options = {"documents": [" ".join(sentences(2000))], "length": 2048, "save_every": 2, "checkpointing": True}
    wanted = results(train(model, tmp_path / "unbroken", "cuda", **options).output)
    with pytest.raises(KeyboardInterrupt):
        train(model, tmp_path / "broken", "cuda", on_step=signal_at(1), **options)
    assert results(train(model, tmp_path / "broken", "cuda", resume=True, **options).output) == wanted


def test_asking_for_checkpoints_makes_the_steps_deterministic(model, tmp_path):
    modes = []
    for save_every in (None, 9):
        note = lambda *_: modes.append(torch.are_deterministic_algorithms_enabled())  # noqa: E731
        train(model, tmp_path, DEVICE, steps=1, save_every=save_every, on_step=note)
    assert modes == [False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 0.02, "rank": 2}, "--learning-rate was 0.01, not 0.02; --rank was 4, not 2"),
        ({"batch": 1, "accumulate": 3}, "--batch times --accumulate was 2, not 3"),
        ({"steps": None}, "--steps was 5, not "),
        ({"length": None}, "--length was 64, not 128"),
        ({"documents": sentences(61)}, "the data or the tokenizer changed"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_another_run_is_refused_by_name_before_the_weights_load(model, stopped, changes, message, monkeypatch):
    monkeypatch.setattr(pretrained, "load_weights", lambda *_: pytest.fail("loaded the weights"))
    saved = (stopped / CHECKPOINT).read_bytes()
    with pytest.raises(ValueError, match=f"cannot resume a different run: {message}"):
        train(model, stopped, DEVICE, resume=True, **changes)
    assert (stopped / CHECKPOINT).read_bytes() == saved


def test_a_run_that_ran_out_of_memory_resumes_with_the_options_that_it_was_advised(tmp_path):
    """A Llama has no dropout, whose draws would follow the division of a step."""
    model, lines, roomy = save_model(tmp_path / "model"), [], {"patch": False, "attention": "sdpa", "steps": 3}
    wanted = train(model, tmp_path / "unbroken", DEVICE, **roomy)
    with pytest.raises(MemoryError, match="add --checkpointing, or leave out --no-patch"):
        train(model, tmp_path / "broken", DEVICE, save_every=1, on_step=mock.Mock(side_effect=MemoryError), **roomy)
    frugal = {"batch": 1, "accumulate": 2, "offload": True, "steps": 3}
    report = train(model, tmp_path / "broken", DEVICE, resume=True, say=lines.append, **frugal)
    assert report.losses == pytest.approx(wanted.losses, abs=5e-2 if HAS_GPU else 1e-4)
    assert re.fullmatch("note +--batch was 2, not 1; .*--no-patch was given, so .* bit for bit", lines[-1])


def test_numpys_numbers_are_settings_like_any_other(model, stopped, unbroken):
    numbers = {"steps": np.int64(5), "rank": np.uint8(4), "learning_rate": np.float64(0.01), "patch": np.True_}
    train(model, stopped, DEVICE, resume=True, **numbers)
    assert results(stopped) == results(unbroken.output)
    for wrong in (2.5, math.nan, math.inf, "2", None):
        with pytest.raises(ValueError, match="batch must be a whole number"):
            Settings(batch=wrong)


def test_a_model_is_known_by_its_contents_and_not_by_its_name(model, stopped, tmp_path, unbroken):
    other = shutil.copytree(model, tmp_path / "other")
    weights = load_file(model / "model.safetensors")
    name = "transformer.h.1.mlp.c_fc.weight"
    weights[name] = weights[name].index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(1.0))
    save_file(weights, other / "model.safetensors")
    with pytest.raises(ValueError, match="the model's weights changed"):
        train(other, stopped, DEVICE, resume=True)

    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 0.1}))
    with pytest.raises(ValueError, match="the model's config changed"):
        train(other, stopped, DEVICE, resume=True)
    assert train(shutil.copytree(model, tmp_path / "moved"), stopped, DEVICE, resume=True).losses == unbroken.losses


def test_resuming_nothing_is_refused(model, tmp_path, unbroken):
    with pytest.raises(ValueError, match="holds no checkpoint; check --output"):
        train(model, tmp_path / "absent", DEVICE, resume=True)
    with pytest.raises(ValueError, match="the run there has finished"):
        train(model, unbroken.output, DEVICE, resume=True)


def test_a_fresh_run_is_refused_where_one_that_asked_for_checkpoints_is_unfinished(model, stopped):
    with pytest.raises(ValueError, match="unfinished run, at step 3; add --resume"):
        train(model, stopped, DEVICE)
    assert names(stopped) == {CHECKPOINT}


def test_after_ctrl_c_alone_a_fresh_run_goes_ahead_and_keeps_the_checkpoint(model, tmp_path):
    saved, lines = [], []
    for rank in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            train(model, tmp_path, DEVICE, rank=rank, on_step=signal_at(1))
        saved.append((tmp_path / CHECKPOINT).read_bytes())
    train(model, tmp_path, DEVICE, steps=1, say=lines.append)
    assert [(tmp_path / f"{CHECKPOINT}.{number}").read_bytes() for number in (1, 2)] == saved
    assert any(f"is now {tmp_path / CHECKPOINT}.2" in line for line in lines)


def test_a_full_disk_keeps_the_checkpoint_before(model, stopped, unbroken, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        train(
            model, stopped, DEVICE, resume=True, say=lambda line: "resumed" in line and patch.setattr(os, "fsync", full)
        )
    assert_resumes(model, stopped, unbroken, first=4)


def test_a_gradient_that_overflows_under_a_finite_loss_keeps_the_checkpoint_before(model, stopped):
    saved, update = (stopped / CHECKPOINT).read_bytes(), Trainer.update

    def overflowing(trainer, rate):
        next(x for x in trainer.adapted.parameters() if x.requires_grad).grad[0, 0] = math.inf
        update(trainer, rate)

    with mock.patch.object(Trainer, "update", overflowing), pytest.raises(ValueError, match="gradient became inf"):
        train(model, stopped, DEVICE, resume=True)
    assert (stopped / CHECKPOINT).read_bytes() == saved


def test_any_damage_to_a_checkpoint_is_noticed(stopped):
    path, choose = stopped / CHECKPOINT, random.Random(0)
    whole = path.read_bytes()
    header = len(whole[: 8 + int.from_bytes(whole[:8], "little")].rstrip())
    for _ in range(60):
        at = choose.randrange(choose.choice([600, header, len(whole)]))
        flipped = whole[:at] + bytes([whole[at] ^ 1 << choose.randrange(8)]) + whole[at + 1 :]
        path.write_bytes(choose.choice([whole[:at], flipped, flipped]))
        with pytest.raises(ValueError, match=r"is damaged|has format version"):
            checkpoint.read(path)


@pytest.mark.parametrize("resume", [True, False])
def test_a_file_that_is_no_checkpoint_is_named_and_left_alone(model, tmp_path, resume):
    path = tmp_path / CHECKPOINT
    for write in (path.touch, lambda: torch.save({}, path), lambda: save_file({"x": torch.ones(1)}, path)):
        write()
        with pytest.raises(ValueError, match=f"{CHECKPOINT} is damaged, or is not a run's checkpoint"):
            train(model, tmp_path, DEVICE, resume=resume)
        assert names(tmp_path) == {CHECKPOINT}


def test_a_newer_format_is_refused(model, stopped, stopped_once):
    with safe_open(stopped_once / CHECKPOINT, "pt") as file:
        save_file(load_file(stopped_once / CHECKPOINT), stopped / CHECKPOINT, file.metadata() | {"version": "2"})
    with pytest.raises(ValueError, match="format version 2, and this warpwave reads 1; upgrade it"):
        train(model, stopped, DEVICE, resume=True)


def test_a_second_ctrl_c_stops_at_once_but_an_echo_of_the_first_does_not(monkeypatch):
    reached = []
    with pytest.raises(KeyboardInterrupt), stopping.deferred():
        for now in (0.0, 0.01, 2.0):
            monkeypatch.setattr(time, "monotonic", lambda now=now: now)
            signal.raise_signal(signal.SIGINT)
            reached.append(now)
    assert reached == [0.0, 0.01]


def test_a_signal_after_the_last_step_is_obeyed_once_the_adapter_is_saved(model, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(model, tmp_path, DEVICE, steps=1, on_step=signal_at(1))
    assert all(results(tmp_path).values())


def test_a_programs_own_handler_is_kept_and_a_thread_can_train(model, tmp_path):
    heard, reports = [], []
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        train(model, tmp_path, DEVICE, steps=2, on_step=signal_at(1, signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [signal.SIGTERM]
    (thread := threading.Thread(target=lambda: reports.append(train(model, tmp_path, DEVICE, steps=1)))).start()
    thread.join()
    assert len(reports) == 1
