"""A step is one replay for each device, with the sampling inside."""

import pytest
import torch

import warpwave as ww
from tests.llm.generation.checkpoints import VOCAB, prompt
from tests.llm.generation.replies import assert_greedy, error_of, requests_of, served
from tests.llm.generation.test_placement import split_before
from warpwave.llm.sampling import Sampler, Sampling

pytestmark = pytest.mark.gpu

EVERYTHING = Sampling(repetition_penalty=1.3, temperature=1.5, top_k=50, top_p=0.9, min_p=0.02)


@pytest.fixture
def replayed(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(graph), replay(graph))[1])
    return graphs


@pytest.fixture
def sampled(monkeypatch):
    calls, sample = [], Sampler.__call__
    monkeypatch.setattr(Sampler, "__call__", lambda *args: (calls.append(None), sample(*args))[1])
    return calls


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("stages", [1, 2])
def test_a_step_is_one_replay_for_each_stage_and_nothing_else(four_bit, stages, fused, launched, replayed, sampled):
    split = split_before(four_bit.folder, 1, "cuda:0", "cuda:0") if stages == 2 else None
    model = ww.load(four_bit.folder, gpu_split=split, fused=fused)
    (request,) = requests_of([prompt(9)], 20)
    call = model.engine.serve([request], EVERYTHING)
    for _ in range(4):
        next(call)
    assert launched and sampled
    for record in (launched, replayed, sampled):
        record.clear()
    for _ in range(10):
        next(call)
    assert (len(replayed), len(set(replayed)), launched, sampled) == (10 * stages, stages, [], [])
    assert error_of(four_bit.twin, request) < 0.06


def test_a_later_call_replays_the_same_graph(four_bit, replayed):
    model = ww.load(four_bit.folder)
    requests = served(model, [prompt(9)], 5) + served(model, [prompt(70)], 5)
    assert len(set(replayed)) == 1
    assert_greedy(four_bit.twin, requests)


@pytest.mark.parametrize("options", [{"graphs": False}, {"backend": "reference"}], ids=str)
def test_with_graphs_off_or_on_the_reference_none_is_replayed(four_bit, options, replayed):
    assert_greedy(four_bit.twin, served(ww.load(four_bit.folder, **options), [prompt(9)], 6))
    assert not replayed


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(top_k=5), Sampling(top_p=0.8), Sampling(1.5, temperature=0), EVERYTHING],
    ids=["temperature", "top_k", "top_p", "penalty", "everything"],
)
def test_a_graph_draws_what_the_sampler_draws_alone_from_the_same_logits(floats, sampling, replayed):
    model = ww.load(floats.folder)
    requests = [requests_of([prompt(9, seed)], 6 + 3 * seed, seed=seed)[0] for seed in range(3)]
    list(model.engine.serve(requests, sampling))
    assert replayed
    for request in requests:
        for step, logits in enumerate(request.logits):
            sampler = Sampler(sampling, 1, VOCAB, logits.device)
            sampler.start([request.tokens[: 9 + step]], [request.seed])
            assert int(sampler(logits[None].clone())[0]) == request.tokens[9 + step]


def test_a_stream_of_the_callers_own_serves(four_bit):
    model = ww.load(four_bit.folder)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        requests = served(model, [prompt(9), prompt(40)], 8)
    torch.cuda.synchronize()
    assert_greedy(four_bit.twin, requests)


def test_a_call_on_another_stream_waits_for_what_the_call_before_queued(four_bit):
    model = ww.load(four_bit.folder)
    served(model, [prompt(9)], 5)  # A capture would wait for every stream.
    with torch.cuda.stream(torch.cuda.Stream()):
        served(model, [prompt(9)], 5)
        torch.cuda._sleep(10**9)
        queued = torch.cuda.current_stream().record_event()
    requests = served(model, [prompt(9)], 5)
    assert queued.query()
    assert_greedy(four_bit.twin, requests)


def test_graphs_for_other_settings_do_not_pile_up(four_bit):
    model, held = ww.load(four_bit.folder), []
    for tenths in range(1, 9):
        model.generate(prompt(9), max_new_tokens=5, temperature=tenths / 10, stop_tokens=[])
        held.append(torch.cuda.memory_allocated())
    assert held[-1] <= held[2]
