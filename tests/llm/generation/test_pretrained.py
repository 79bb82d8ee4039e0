"""A real model against Transformers, in floats and in 4 bits.

WARPWAVE_TEST_MODEL names a folder to use instead: one `model.safetensors`, in floats or in 4-bit GPTQ.
"""

import copy
import math
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download

import warpwave as ww
from tests.conftest import HAS_GPU
from tests.llm.generation import rounding
from tests.llm.generation.checkpoints import logits
from tests.llm.generation.replies import PLAINLY, assert_greedy, served

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The sun is", "Once upon a time, there was a little girl who lived in a small", "One, two, three, four,"]
TEXT = (
    "Water is found in many places on the earth. Most of it is in the sea, and some of it is in rivers and under the "
    "ground. When the sun heats the sea, some of the water goes up into the air. High above the ground the air is "
    "cold, and so the water comes down again as rain. Plants and animals need this water to live, and people use it "
    "to grow their food."
)
COUNT = 24 if HAS_GPU else 6


class Case(NamedTuple):
    folder: Path
    twin: hf.PreTrainedModel
    tokenizer: hf.PreTrainedTokenizerBase
    dtype: torch.dtype
    tolerance: float
    continuations: list[list[int]]
    perplexity: float


@pytest.fixture(scope="module")
def source():
    if named := os.environ.get("WARPWAVE_TEST_MODEL"):
        return Path(named)
    try:
        return Path(snapshot_download(MODEL, allow_patterns=["*config.json", "*token*.json", "model.safetensors"]))
    except Exception as error:  # Which kind depends on the HTTP library.
        pytest.skip(f"cannot fetch {MODEL} ({type(error).__name__}); WARPWAVE_TEST_MODEL names a folder to use")


@pytest.fixture(scope="module", params=["floats", "4 bits"])
def case(request, source, tmp_path_factory):
    folder, quantised = source, "quantization_config" in rounding.config_in(source)
    if quantised != (request.param == "4 bits"):
        folder = (rounding.save_dequantised if quantised else rounding.save_rounded)(
            source, tmp_path_factory.mktemp("m")
        )
    twin, tokenizer = rounding.twin_of(folder), hf.AutoTokenizer.from_pretrained(folder)
    dtype = torch.float16 if HAS_GPU else torch.float32
    tolerance = tolerance_of(twin.cuda(), tokenizer, dtype) if HAS_GPU else 2e-3
    continuations = [continuation(twin, tokenizer(text).input_ids, tolerance) for text in PROMPTS]
    return Case(
        folder, twin, tokenizer, dtype, tolerance, continuations, perplexity_of(twin, tokenizer(TEXT).input_ids)
    )


def tolerance_of(twin, tokenizer, dtype):
    """Three times the error that Transformers has in that dtype."""
    narrow, tokens = copy.deepcopy(twin), tokenizer(TEXT).input_ids
    for weight in narrow.parameters():  # As from_pretrained does, this leaves the rotary frequencies in float32.
        weight.data = weight.data.to(dtype)
    error = float((logits(narrow, tokens) - logits(twin, tokens)).abs().max())
    assert math.isfinite(error)
    return 3 * error


def perplexity_of(twin, tokens):
    theirs = logits(twin, tokens).cpu()
    perplexity = math.exp(torch.nn.functional.cross_entropy(theirs[:-1], torch.tensor(tokens[1:])))
    assert perplexity < 30  # It is English, to a model that knows English.
    return perplexity


def continuation(twin, tokens, tolerance):
    """Transformers' greedy tokens, up to the first that an error within the tolerance could change."""
    ids = torch.tensor([tokens], device=twin.device)
    settings = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None, "pad_token_id": 0}
    reply = twin.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=COUNT, **settings)[0].tolist()
    best = logits(twin, reply[:-1])[len(tokens) - 1 :].topk(2).values
    close = [*(best[:, 0] - best[:, 1] < 2 * tolerance).tolist(), True]
    return reply[len(tokens) :][: close.index(True)]


@pytest.mark.parametrize("graphs", [pytest.param(True, marks=pytest.mark.gpu), False], ids=["graphs", "no graphs"])
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
def test_greedy_text_and_perplexity_match_transformers(case, fused, graphs):
    model = ww.load(case.folder, dtype=case.dtype, fused=fused, graphs=graphs, context=256, cache_tokens=512)
    assert model.engine.graphed == [graphs]
    packed = any(isinstance(module, ww.QuantLinear) for module in model.modules())
    assert packed == ("quantization_config" in rounding.config_in(case.folder))
    prompts = [case.tokenizer(text).input_ids for text in PROMPTS]

    batch = served(model, prompts, COUNT)
    assert_greedy(case.twin, batch, case.tolerance)
    for tokens, request, expected in zip(prompts, batch, case.continuations, strict=True):
        assert request.tokens[len(tokens) :][: len(expected)] == expected
    if HAS_GPU:
        assert_greedy(case.twin, served(model, prompts[1:2], COUNT), case.tolerance)
    expected = case.continuations[2]
    assert len(expected) >= (1 if HAS_GPU else COUNT)
    text = model.generate(PROMPTS[2], max_new_tokens=COUNT, **PLAINLY)
    assert text.startswith(case.tokenizer.decode(expected, skip_special_tokens=True))
    assert model.perplexity(TEXT) == pytest.approx(case.perplexity, rel=0.005 if HAS_GPU else 1e-4)


@pytest.mark.gpu
def test_bfloat16_is_as_accurate_as_in_transformers(case):
    model, prompts = ww.load(case.folder, dtype="bfloat16"), [case.tokenizer(text).input_ids for text in PROMPTS]
    assert_greedy(case.twin, served(model, prompts, COUNT), tolerance_of(case.twin, case.tokenizer, torch.bfloat16))
    assert model.perplexity(TEXT) == pytest.approx(case.perplexity, rel=0.03)


def test_a_model_loads_by_its_id_on_the_hub(source):
    if os.environ.get("WARPWAVE_TEST_MODEL"):
        pytest.skip("WARPWAVE_TEST_MODEL names a folder")
    assert ww.load(MODEL).generate("The capital of France is", temperature=0, max_new_tokens=1) == " Paris"
