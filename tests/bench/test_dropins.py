"""The host section of `warpwave bench dropins`. That of JAX is tested beside JAX's drop-in."""

import dataclasses

import pytest
import torch

from tests.bench.fakes import FakeMeter
from warpwave.bench.dropins import host


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(host, "ROUNDS", 1)


def test_every_drop_in_agrees_with_its_direct_call():
    rows = list(host.rows(FakeMeter()))
    assert {row.results[host.OURS].status for row in rows} == {"ok"}
    assert {row.label.split()[0].split("_")[0].strip(",") for row in rows} >= {"flash", "sdpa", "switch", "flex", "TE"}


def test_figures_are_differences_and_a_wrong_result_has_none(monkeypatch):
    class Reading(FakeMeter):
        def host_seconds(self, work):
            return [3e-6 if work is right.dropin else 1e-6]

        def memory_bytes(self, work):
            return 100, 700 if work is right.dropin else 200

    right = host.Pair("right", lambda: torch.ones(4), lambda: torch.ones(4), trains=False)
    wrong = dataclasses.replace(right, name="wrong", dropin=lambda: torch.full((4,), torch.nan))
    monkeypatch.setattr(host, "pairs", lambda device: [right, wrong])
    results = [row.results[host.OURS] for row in host.rows(Reading())]
    assert [result.value for result in results] == [pytest.approx(2), 500, None]
    assert results[-1].status == "wrong"
