"""Batches, chunks and turns at one cache: whatever else goes on, a sequence gets the logits of Transformers."""

import inspect
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import warpwave as ww
from tests.llm.generation.checkpoints import greedy, prompt, save
from tests.llm.generation.replies import GREEDY, PLAINLY, assert_greedy, requests_of, served
from warpwave.llm import engine
from warpwave.llm.cache import PAGE, Cache, Holding, layer_bytes, pages_for
from warpwave.llm.engine import MOST_ROWS, Request

UNEQUAL = [prompt(length) for length in (1, 61, 7, 64, 126)]
with_and_without_graphs = pytest.mark.parametrize("graphs", [pytest.param(True, marks=pytest.mark.gpu), False])


def most_at_once(model, requests):
    return max(sum(bool(x.holding.pages) for x in requests) for _ in model.engine.serve(requests, GREEDY))


@with_and_without_graphs
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
def test_unequal_prompts_cross_pages_alone_and_in_a_batch(four_bit, fused, graphs):
    model = ww.load(four_bit.folder, cache_tokens=1024, fused=fused, graphs=graphs)
    batch = requests_of(UNEQUAL, 6)
    assert most_at_once(model, batch) == len(UNEQUAL)
    assert_greedy(four_bit.twin, batch + served(model, UNEQUAL[:1], 6) + served(model, UNEQUAL[1:2], 6))


def test_generate_gives_each_prompt_its_own_reply_in_order(floats):
    replies = ww.load(floats.folder, device="cpu").generate(UNEQUAL, max_new_tokens=3, **PLAINLY)
    assert replies == [greedy(floats.twin, tokens, 3) for tokens in UNEQUAL]


@with_and_without_graphs
def test_prompts_that_the_cache_cannot_hold_wait_their_turn(floats, graphs):
    model, choose = ww.load(floats.folder, context=192, graphs=graphs), random.Random(0)
    requests = [requests_of([prompt(n)], choose.randint(1, 9))[0] for n in (5, 40, 183, 20, 30, 70, 2, 9, 50)]
    assert most_at_once(model, requests) == 3
    assert all(len(request.tokens) == request.end and not request.holding.pages for request in requests)
    assert [request.prefilled for request in requests] == [5, 40, 183, 20, 30, 70, 2, 9, 50]
    assert_greedy(floats.twin, requests)


def test_more_prompts_than_a_step_has_rows(floats):
    model = ww.load(floats.folder, context=64, cache_tokens=64 * 80)
    requests = requests_of([prompt(2, seed) for seed in range(MOST_ROWS + 2)], 4)
    assert most_at_once(model, requests) == MOST_ROWS
    assert_greedy(floats.twin, requests[::13])


@with_and_without_graphs
def test_a_stop_token_ends_one_row_and_leaves_the_others_right(floats, graphs):
    model = ww.load(floats.folder, graphs=graphs)
    requests = requests_of([prompt(9), prompt(5), prompt(30)], 9)
    for request in model.engine.serve(requests, GREEDY):
        if request is requests[1] and len(request.tokens) == 5 + 3:
            request.stop_tokens = range(1000)
    assert [len(request.logits) for request in requests] == [9, 4, 9]
    assert_greedy(floats.twin, requests)


def test_a_sequence_may_fill_the_context_and_the_cache_to_the_last_slot(floats):
    assert_greedy(floats.twin, served(ww.load(floats.folder, context=128), [prompt(123)], 5))
    assert_greedy(floats.twin, served(ww.load(floats.folder, context=129), [prompt(128), prompt(127)], 1))


@pytest.mark.parametrize("chunk", [1, 7, 33, 64, 2048])
def test_a_prompt_is_read_in_chunks_of_any_size(floats, chunk):
    model, length, seen = ww.load(floats.folder, chunk=chunk), 10 if chunk == 1 else 71, []
    model.network.stages[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    model.network.head.register_forward_pre_hook(lambda _, inputs: seen.append(-inputs[0][..., 0].numel()))
    assert_greedy(floats.twin, served(model, [prompt(length)], 2))
    assert seen[: seen.index(-1)] == [min(chunk, length - start) for start in range(0, length, chunk)]


@pytest.mark.gpu
def test_the_memory_of_a_prompt_is_bounded_by_the_chunk(tmp_path):
    folder, _ = save(tmp_path, intermediate_size=8192, max_position_embeddings=4096, tokenizer=False)

    def peak(chunk):
        model = ww.load(folder, chunk=chunk)
        model.generate(prompt(4000), max_new_tokens=1)  # BLAS takes its workspace.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model.generate(prompt(4000, 1), max_new_tokens=1)
        return torch.cuda.max_memory_allocated() - before

    assert peak(250) < peak(4000) / 6


@pytest.mark.parametrize("kept", [0, 20, 66, 72])
def test_a_later_request_reads_only_what_its_holding_lacks(floats, kept):
    model = ww.load(floats.folder)
    (first,) = requests_of([prompt(66)], 6, keeps_pages=True)
    list(model.engine.serve([first], GREEDY))
    (second,) = requests_of([[*first.tokens[:kept], *range(260, 265)]], 3, holding=first.holding)
    list(model.engine.serve([second], GREEDY))
    assert second.prefilled == 5 + (kept == 72)  # The last token of a reply is never read.
    assert_greedy(floats.twin, [first, second])


@with_and_without_graphs
@pytest.mark.parametrize("cache_tokens", [64, 128, 256])
def test_calls_may_take_turns_whether_or_not_the_cache_holds_them_all(floats, cache_tokens, graphs):
    model, choose = ww.load(floats.folder, context=64, cache_tokens=cache_tokens, graphs=graphs), random.Random(1)
    requests = requests_of([prompt(length) for length in (3, 20, 9, 1)], 7)
    calls = [model.engine.serve(some, GREEDY) for some in (requests[:2], requests[2:3], requests[3:])]
    while calls:
        if next(call := choose.choice(calls), None) is None:
            calls.remove(call)
    assert all(len(request.tokens) == request.end for request in requests)
    assert (sum(request.prefilled for request in requests) == 33) == (cache_tokens == 256)
    assert_greedy(floats.twin, requests)


def test_interleaved_streams_give_the_text_that_each_gives_alone(four_bit):
    model, settings = ww.load(four_bit.folder, device="cpu", context=64), {"max_new_tokens": 6, "stop_tokens": []}
    streams = {seed: model.stream("Hello", seed=seed, **settings) for seed in (1, 2)}
    texts = dict.fromkeys(streams, "")
    for seed in [1, 2] * 7:
        texts[seed] += next(streams[seed], "")
    assert texts == {seed: model.generate("Hello", seed=seed, **settings) for seed in streams}
    assert texts[1] != texts[2]


def test_threads_may_share_a_model(floats):
    model = ww.load(floats.folder, context=128)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: served(model, [prompt(n), prompt(n + 3)], 5), [2, 30, 9, 62]))
    assert_greedy(floats.twin, [request for requests in results for request in requests])


def test_a_request_that_another_thread_ends_during_a_step_stays_ended(floats):
    model, (request,) = ww.load(floats.folder, device="cpu"), requests_of([prompt(9)], 9)
    call = model.engine.serve([request], GREEDY)
    next(call)
    model.network.head.register_forward_hook(lambda *_: setattr(request, "ended", True))
    assert len(list(call)) == 1


def test_a_call_that_is_dropped_gives_its_pages_back(floats):
    model, requests = ww.load(floats.folder), requests_of([prompt(9), prompt(5)], 9)
    call = model.engine.serve(requests, GREEDY)
    for _ in range(5):
        next(call)
    assert all(request.holding.pages for request in requests)
    del call
    assert not any(request.holding.pages for request in requests)


def interrupted(work, when):
    """Raise KeyboardInterrupt as the `when`th function of the package is entered. Returns how many were."""
    count, home = 0, str(Path(engine.__file__).parent)

    def trace(frame, event, _):
        nonlocal count
        if frame.f_code.co_filename.startswith(home) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            count += 1
            if count == when:
                raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_an_interrupt_at_any_point_loses_no_page_and_spoils_no_kept_prefix(floats):
    model = ww.load(floats.folder, context=128, chunk=8)

    def attempt(when):
        model.engine.forget()
        kept = Request(prompt(11), 15, keeps_pages=True)
        requests.append(kept)
        return interrupted(lambda: list(model.engine.serve([kept, Request(prompt(3), 6)], GREEDY)), when)

    requests = served(model, [prompt(11), prompt(3)], 4)  # What is done only once is not to be counted.
    total = attempt(None)
    for when in random.Random(0).sample(range(1, total + 1), 20):
        with pytest.raises(KeyboardInterrupt):
            attempt(when)
        assert torch.is_grad_enabled()
        again = requests_of([[*requests[-1].tokens, 7]], 3, holding=requests[-1].holding) + requests_of([[5]], 3)
        assert most_at_once(model, again) == 2
        assert_greedy(floats.twin, again)


def test_logits_that_are_not_finite_are_an_error_that_leaves_the_model_usable(floats):
    model = ww.load(floats.folder)
    model.network.stages[0].embeddings[270] = torch.inf
    for settings in ({"temperature": 0}, {"top_k": 5}, {"top_p": 0.5}):
        with pytest.raises(FloatingPointError, match="logits are not finite"):
            model.generate([270] * 40, **settings)
    assert_greedy(floats.twin, served(model, [prompt(3)], 4) + served(model, [prompt(35)], 4))


@pytest.mark.parametrize("seed", range(4))
def test_no_page_is_held_twice_and_the_least_recent_holdings_go_first(floats, seed):
    config, choose = ww.load(floats.folder, device="cpu").network.config, random.Random(seed)
    cache = Cache(config, [torch.device("cpu")], 8 * PAGE, torch.float16)
    assert sum(x.nbytes for x in cache.pages[0]) == layer_bytes(config, 8 * PAGE, torch.float16)
    holdings = [Holding() for _ in range(5)]  # the least recently reserved first
    for _ in range(300):
        holding, tokens = choose.choice(holdings), choose.randint(1, 5 * PAGE)
        if choose.random() < 0.1:
            cache.release(holding)
        spared = [other for other in holdings if other is not holding and choose.random() < 0.3]
        before = {other: list(other.pages) for other in holdings}
        fits = pages_for(tokens) + sum(len(other.pages) for other in spared) <= 8
        assert cache.reserve(holding, tokens, spared) == fits
        if not fits:
            assert before == {other: other.pages for other in holdings}
            continue
        assert len(holding.pages) == pages_for(tokens)
        assert holding.pages[: len(before[holding])] == before[holding][: pages_for(tokens)]
        assert all(other.pages == before[other] for other in spared)
        rest = [other for other in holdings if other is not holding and other not in spared and before[other]]
        lost = [other for other in rest if other.pages != before[other]]
        assert lost == rest[: len(lost)] and not any(other.pages or other.tokens for other in lost)
        held = [page for other in holdings for page in other.pages]
        assert len(set(held)) == len(held) and set(held) <= set(range(1, 9))
        assert not lost or len(held) + len(before[lost[-1]]) > 8
        holding.tokens[:] = range(tokens)
        holdings = [*(other for other in holdings if other is not holding), holding]
