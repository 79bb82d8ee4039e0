"""Replies with the logits of every step, and holding them against a Transformers twin."""

import torch

from tests.llm.generation.checkpoints import logits, prompt
from warpwave.llm.engine import Request
from warpwave.llm.sampling import Sampling

GREEDY = Sampling(temperature=0)
PLAINLY = {"temperature": 0, "stop_tokens": []}
# For the tiny models, whose logits have a deviation of 1.2. Those for 16 bits are the ones that the fixtures come with.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.06, torch.bfloat16: 0.4}


def requests_of(prompts, count, **fields):
    return [Request(list(tokens), len(tokens) + count, logits=[], **fields) for tokens in prompts]


def served(model, prompts, count, sampling=GREEDY):
    requests = requests_of(prompts, count)
    for _ in model.engine.serve(requests, sampling):
        pass
    assert [len(request.tokens) for request in requests] == [len(tokens) + count for tokens in prompts]
    return requests


def error_of(twin, request):
    """The largest, over all steps. The twin reads our tokens, so that a near tie cannot part the two."""
    ours = torch.stack(request.logits).float().cpu()
    return float((ours - logits(twin, request.tokens[:-1])[-len(ours) :].float().cpu()).abs().max())


def assert_greedy(twin, requests, tolerance=None):
    """So each token is the twin's own, unless the twin's best two are within twice the tolerance."""
    for request in requests:
        ours = torch.stack(request.logits)
        assert error_of(twin, request) < (tolerance or TOLERANCES[ours.dtype])
        assert ours.argmax(-1).tolist() == request.tokens[-len(ours) :]


def assert_same(model, twin, length=21, count=4):
    """With no cache, and through it."""
    tokens = prompt(length)
    ours = model(torch.tensor([tokens]))[0]
    torch.testing.assert_close(ours.float().cpu(), logits(twin, tokens), atol=TOLERANCES[model.dtype], rtol=0)
    assert_greedy(twin, served(model, [tokens], count))
