"""What one step computes: its gradient however it is divided, and its learning rate."""

import csv
import math
import random
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import LlamaForCausalLM

from tests.llm.tiny import save_model
from tests.llm.training.runs import assert_same_gradients, gradients, train
from warpwave.llm.settings import SCHEDULES, Settings
from warpwave.llm.training import schedule
from warpwave.llm.training.data import IGNORED, Batch
from warpwave.llm.training.dealing import deal


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("batch", [1, 2])
def test_accumulated_rows_give_the_gradients_of_one_batch(llama, tmp_path, device, batch):
    whole, wanted = gradients(llama, tmp_path, device, batch=4)
    parts, got = gradients(llama, tmp_path, device, batch=batch, accumulate=4 // batch)
    assert_same_gradients(got, wanted, device == "cpu")
    ours, theirs = ((report.loss_before, *report.losses, report.loss_after) for report in (parts, whole))
    assert ours == pytest.approx(theirs, abs=1e-5 if device == "cpu" else 5e-2)


def test_so_they_do_for_a_model_that_ignores_num_items_in_batch(llama, tmp_path, device):
    forward = LlamaForCausalLM.forward

    def deaf(self, *args, num_items_in_batch=None, **kwargs):
        return forward(self, *args, **kwargs)

    wanted = gradients(llama, tmp_path, device, batch=4, patch=False)[1]
    with mock.patch.object(LlamaForCausalLM, "forward", deaf):
        got = gradients(llama, tmp_path, device, batch=1, accumulate=4, patch=False)[1]
    assert_same_gradients(got, wanted, device == "cpu")


def test_dealing_counts_each_target_once_and_keeps_the_processes_in_step():
    choose = random.Random(0)
    for _ in range(200):
        count, rows, processes = choose.randint(1, 12), choose.randint(1, 4), choose.randint(1, 5)
        ids = torch.arange(count * 6).view(count, 6)
        labels = ids.masked_fill(torch.rand(count, 6) < 0.7, IGNORED)
        labels[-1, -1] = ids[-1, -1]
        hands = [deal(Batch(ids, ids, labels), rows, rank, processes) for rank in range(processes)]
        assert len({len(hand) for hand in hands}) == 1
        weights = torch.zeros(count * 6, dtype=torch.float64)
        for share in (share for hand in hands for share in hand):
            assert len(share.rows.labels) <= rows
            weights[share.rows.labels[share.rows.labels != IGNORED]] += share.weight / share.rows.targets
        wanted = (labels != IGNORED).flatten().double()
        torch.testing.assert_close(weights, wanted / wanted.sum())


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({}, [1, 4 / 5, 3 / 5, 2 / 5, 1 / 5]),
        ({"warmup": 2}, [1 / 2, 1, 3 / 4, 2 / 4, 1 / 4]),
        ({"schedule": "cosine", "warmup": 3}, [1 / 3, 2 / 3, 1, 3 / 4, 1 / 4]),
        ({"schedule": "constant", "warmup": 0}, [1] * 5),
    ],
    ids=str,
)
def test_the_optimizer_follows_the_schedule_and_the_table_records_it(llama, tmp_path, device, changes, wanted):
    rates = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
        report = train(llama, tmp_path, device, **{"schedule": Settings().schedule} | changes)
    assert rates == pytest.approx([0.01 * factor for factor in wanted])
    header, *rows = csv.reader((tmp_path / "adapter_losses.csv").read_text().splitlines())
    assert header == ["step", "loss", "learning_rate"]
    assert [tuple(map(float, row)) for row in rows] == list(zip(range(1, 6), report.losses, rates, strict=True))


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_rises_to_its_peak_and_never_reaches_zero(name):
    for steps in range(1, 25):
        for warmup in range(steps + 1):
            settings = Settings(steps=steps, warmup=warmup, schedule=name, learning_rate=1.0)
            rates, peak = [schedule.rate(settings, done) for done in range(steps)], max(warmup, 1) - 1
            assert rates[peak] == max(rates) == 1
            assert min(rates) > 0
            assert rates == sorted(rates[:peak]) + sorted(rates[peak:], reverse=True)


def test_the_default_warmup_is_a_tenth_of_the_steps(llama, tmp_path, device):
    train(llama, tmp_path, device, steps=11, length=8, batch=1)
    first = (tmp_path / "adapter_losses.csv").read_text().splitlines()[1]
    assert math.isclose(float(first.split(",")[2]), 0.01 / 2)
