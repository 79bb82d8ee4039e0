"""What may be drawn is what Transformers' processors leave, as often as they say, and a seed fixes it."""

import math
import random

import pytest
import torch
import transformers as hf

import warpwave as ww
from tests.llm.generation.checkpoints import prompt
from warpwave.llm.sampling import Sampler, Sampling, candidates


def processed(logits, sampling, history):
    """Transformers' scores, with its processors in the order of its `generate`."""
    steps = [
        hf.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        hf.TemperatureLogitsWarper(float(sampling.temperature)),
        hf.TopKLogitsWarper(sampling.top_k or logits.shape[1]),
        hf.TopPLogitsWarper(sampling.top_p),
        hf.MinPLogitsWarper(sampling.min_p),
    ]
    return hf.LogitsProcessorList(steps)(torch.tensor([history] * len(logits)), logits.double().cpu())


def draws(logits, sampling, seeds, history=(0,), steps=1):
    """(seeds, steps), from the same logits each time."""
    sampler = Sampler(sampling, len(seeds), len(logits), logits.device)
    sampler.start([history] * len(seeds), list(seeds))
    return torch.cat([sampler(logits.repeat(len(seeds), 1))[0] for _ in range(steps)], 1).cpu()


def assert_frequencies(drawn, chances):
    """Within five deviations in every cell, and never what has no chance."""
    counts, expected = drawn.flatten().bincount(minlength=len(chances)), chances * drawn.numel()
    assert not counts[chances == 0].any()
    assert ((counts - expected).abs() <= 5 * (expected * (1 - chances)).sqrt() + 1).all()


@pytest.mark.parametrize("seed", range(40))
def test_the_kept_tokens_and_their_chances_are_those_of_transformers(device, seed):
    choose = random.Random(seed)
    vocab = choose.choice([2, 255, 256, 257, 1000])
    sampling = Sampling(
        temperature=choose.choice([0.3, 1, 2.5]),
        top_k=choose.choice([0, 0, 2, 40, vocab, 5000]),
        top_p=choose.choice([1, 0, 0.3, 0.9, 0.99]),
        min_p=choose.choice([0, 0, 0.01, 0.3, 1]),
    )
    logits = torch.randn(3, vocab, generator=torch.Generator().manual_seed(seed)) * 2
    scores, ids = candidates(logits.to(device, copy=True), torch.arange(vocab, device=device), sampling)
    ours = torch.full_like(logits, -math.inf).scatter(1, ids.cpu(), scores.cpu())
    theirs = processed(logits, sampling, [0])
    assert torch.equal(ours.isfinite(), theirs.isfinite())
    torch.testing.assert_close(ours.softmax(1), theirs.softmax(1).float())


def test_top_p_holds_over_a_large_vocabulary(device):
    logits, sampling = torch.randn(1, 128_256) * 2, Sampling(temperature=1, top_p=0.9)
    scores, ids = candidates(logits.to(device), torch.arange(128_256, device=device), sampling)
    kept = logits.double().softmax(1)[0, ids[scores.isfinite()].cpu()]
    assert float(kept.sum()) == pytest.approx(0.9, abs=2e-5)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=1),
        Sampling(temperature=0.5),
        Sampling(temperature=2, top_k=5),
        Sampling(temperature=1, top_p=0.7),
        Sampling(temperature=1, min_p=0.2),
        Sampling(repetition_penalty=2, temperature=1),
        Sampling(repetition_penalty=0.6, temperature=1.5, top_k=12, top_p=0.9, min_p=0.1),
    ],
    ids=lambda sampling: "-".join(map(str, vars(sampling).values())),
)
def test_tokens_are_drawn_as_often_as_transformers_would(device, sampling):
    logits, history = torch.randn(20), [1, 3, 3, 4, 9, 15]
    chances = processed(logits[None], sampling, history).softmax(1)[0]
    assert_frequencies(draws(logits.to(device), sampling, range(5000), history), chances)


def test_draws_are_independent_between_steps_and_between_neighbouring_seeds(device):
    drawn = draws(torch.zeros(4, device=device), Sampling(), range(100), steps=100)
    for first, second in [
        (drawn[:, ::2], drawn[:, 1::2]),
        (drawn[::2], drawn[1::2]),
        (drawn[::2, 1:], drawn[1::2, :-1]),
        (drawn[::2, :-1], drawn[1::2, 1:]),
    ]:
        assert_frequencies(first * 4 + second, torch.full((16,), 1 / 16))


def test_a_long_tail_gets_its_share_and_no_more(device):
    logits = torch.zeros(4096, dtype=torch.bfloat16, device=device)
    logits[0] = 10
    tail = 4095 / (4095 + math.exp(10))
    drawn = draws(logits, Sampling(temperature=1), range(1000))
    assert_frequencies((drawn > 0).long(), torch.tensor([1 - tail, tail]))


def test_a_draw_depends_on_its_seed_and_position_but_not_on_its_row_or_on_a_restart(device):
    logits, seeds = torch.randn(50, device=device), [5, -1, 2**64 + 9, 0]
    together = draws(logits, Sampling(), seeds, steps=8)
    assert len({tuple(row) for row in together.tolist()}) == len(seeds)
    for row, seed in zip(together, seeds, strict=True):
        assert torch.equal(draws(logits, Sampling(), [seed], [0] * 4, steps=5)[0], row[3:])


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 2e-5}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_each_extreme_is_greedy(device, settings):
    logits = (torch.randperm(300) / 8).half().to(device)
    assert draws(logits, Sampling(**settings), range(20)).eq(int(logits.argmax())).all()


def test_the_penalty_counts_the_prompt_and_the_reply_as_transformers_does(floats):
    model, prompts = ww.load(floats.folder, device="cpu"), [prompt(60), prompt(4)]
    settings = {"max_new_tokens": 16, "repetition_penalty": 3.0}
    ours = model.generate(prompts, temperature=0, stop_tokens=[], **settings)
    for tokens, reply in zip(prompts, ours, strict=True):
        theirs = floats.twin.generate(torch.tensor([tokens]), do_sample=False, eos_token_id=None, **settings)
        assert reply == theirs[0, len(tokens) :].tolist()
    assert ours != model.generate(prompts, temperature=0, stop_tokens=[], max_new_tokens=16)


def test_a_seed_fixes_a_reply_whatever_the_batch_and_the_cache(floats):
    model, tight = (ww.load(floats.folder, device="cpu", context=context) for context in (256, 64))
    settings = {"max_new_tokens": 6, "temperature": 1.5, "top_p": 0.95, "repetition_penalty": 1.2, "stop_tokens": []}
    prompts = [prompt(5), prompt(5), prompt(30)]
    batch = model.generate(prompts, seed=7, **settings)
    assert batch[0] != batch[1]
    assert batch == [model.generate(tokens, seed=7 + number, **settings) for number, tokens in enumerate(prompts)]
    assert batch == tight.generate(prompts, seed=7, **settings)


def test_with_no_seed_torchs_generator_gives_one_and_with_one_it_is_left_alone(floats):
    model = ww.load(floats.folder)

    def reply(**settings):
        return model.generate(prompt(5), max_new_tokens=6, temperature=2, stop_tokens=[], **settings)

    torch.manual_seed(3)
    first, second = reply(), reply()
    torch.manual_seed(3)
    reply(seed=1)
    assert reply() == first != second


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", "hot"),
        ("top_k", 2.5),
        ("top_k", True),
        ("top_p", 1.5),
        ("min_p", -0.1),
        ("repetition_penalty", 0),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} is {value!r}; it must be"):
        Sampling(**{name: value})
