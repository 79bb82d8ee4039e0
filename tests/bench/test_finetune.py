import importlib.util
import math
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.bench.fakes import TINY_LLAMA, FakeMeter

pytest.importorskip("peft")
from transformers.models.llama import modeling_llama

from warpwave.bench import lora, meter
from warpwave.bench.finetune import card, check, liger, runs, sections, targets
from warpwave.bench.finetune.job import Contender, Job
from warpwave.bench.finetune.weights import Frozen
from warpwave.bench.results import Result, Row, read_report
from warpwave.cli.main import main
from warpwave.quant.linear import QuantLinear

GIB = 2**30
TOKENS = 64
FULL = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of much")
STOCK_ROTARY = modeling_llama.apply_rotary_pos_emb


def lent_rotary(*args, **options):
    return STOCK_ROTARY(*args, **options)


def who(model):
    """Which contender a model's forward belongs to."""
    if model.config._attn_implementation == "warpwave":
        return "warpwave"
    name = "liger" if modeling_llama.apply_rotary_pos_emb is lent_rotary else "sdpa"
    return name + "+autocast" * torch.is_autocast_enabled("cpu")


class Gpu(FakeMeter):
    """Stands in for the meter and for `torch.cuda`. The steps are real, and what they cost is scripted."""

    def __init__(self):
        super().__init__()
        self.total, self.fraction, self.weights, self.peak = 80 * GIB, 1.0, 0, 0
        self.seconds = {"sdpa": 2, "sdpa+autocast": 1.6, "liger": 1, "liger+autocast": 1.25, "warpwave": 0.5}
        self.gib = {"sdpa": 12, "sdpa+autocast": 16, "liger": 5, "liger+autocast": 4, "warpwave": 3}  # at TOKENS
        self.steps, self.made_under = [], []

    def frozen(self, *args, packed):
        self.made_under.append(round(self.total * self.fraction / GIB))
        self.weights = (5 if packed else 15) * GIB
        self._take(self.weights)
        return Frozen(*args, packed=packed)

    def loss_of(self, model, ids):
        self.steps.append(who(model))
        self._take(self.weights + self.gib[who(model)] * GIB * ids.numel() // TOKENS)
        return lora.loss_of(model, ids)

    def _take(self, size):
        if size > self.total * self.fraction:
            raise torch.OutOfMemoryError(*FULL.args)
        self.peak = max(self.peak, size)

    def wall_seconds(self, work):
        work()
        return [self.seconds[self.steps[-1]]]

    def cuda(self):
        return SimpleNamespace(
            is_initialized=lambda: False,
            mem_get_info=lambda device: (self.total, self.total),
            memory_reserved=lambda device: 0,
            memory_allocated=lambda device: self.weights,
            max_memory_allocated=lambda device: self.peak,
            max_memory_reserved=lambda device: self.peak + GIB // 2,
            reset_peak_memory_stats=lambda device: setattr(self, "peak", 0),
            get_per_process_memory_fraction=lambda device: self.fraction,
            set_per_process_memory_fraction=lambda fraction, device: setattr(self, "fraction", fraction),
        )


@pytest.fixture
def gpu(monkeypatch):
    """With a Liger that, like the real one, rebinds a name in Transformers."""
    fake = Gpu()
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    monkeypatch.setattr(card, "cuda", fake.cuda())
    monkeypatch.setattr(card, "release", lambda: None)
    monkeypatch.setattr(meter, "Meter", lambda: fake)
    monkeypatch.setattr(sections, "Frozen", fake.frozen)
    monkeypatch.setattr("warpwave.bench.finetune.job.loss_of", fake.loss_of)
    monkeypatch.setattr(lora, "LLAMA_3_8B", TINY_LLAMA)
    monkeypatch.setattr(sections, "FinetuneBench", partial(sections.FinetuneBench, shape=TINY_LLAMA))
    monkeypatch.setattr(sections, "LAYERS", 1)
    monkeypatch.setattr(sections, "TOKENS", TOKENS)

    def apply(model):
        modeling_llama.apply_rotary_pos_emb = lent_rotary

    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", SimpleNamespace(apply_liger_kernel_to_llama=apply))
    return fake


@pytest.fixture
def bench(tmp_path):
    def run(*only, layers=1, tokens=TOKENS, status=0):
        options = ["--layers", str(layers), "--tokens", str(tokens), "--output", str(tmp_path)]
        assert main(["bench", "finetune", *options, *(["--only", *only] if only else [])]) == status
        return read_report(tmp_path / "finetune.json")

    return run


def results(report, measure):
    return [row.results for row in report.rows if row.measure == measure]


def values(report, measure):
    return [{name: x.value for name, x in row.items()} for row in results(report, measure)]


def verdicts(report):
    return [(verdict, figure) for _, verdict, _, figure, _ in targets.verdicts(report.rows)]


def job_of(device="cpu", *, packed=False, layers=1, shape=TINY_LLAMA):
    return Job(Frozen(lora.config_of(layers, TOKENS, shape), torch.device(device), packed=packed), TOKENS)


def after_patching(monkeypatch, change):
    real = runs.patch
    monkeypatch.setattr(runs, "patch", lambda model, **options: (real(model, **options), change(model))[0])


def test_the_whole_run_reports_each_contenders_own_figures(gpu, bench, monkeypatch, tmp_path):
    offloads, real = [], runs.patch
    monkeypatch.setattr(
        runs, "patch", lambda model, offload: (offloads.append(offload), real(model, offload=offload))[1]
    )
    report = bench()
    assert report.command == f"warpwave bench finetune --only peers capped --layers 1 --tokens {TOKENS}"
    assert values(report, "above weights") == [gpu.gib]
    assert values(report, "speed, one step") == [{name: TOKENS / s for name, s in gpu.seconds.items()}]
    assert values(report, "speed, in turns") == [{"warpwave": 128, "sdpa": 40, "liger": 64}]
    assert report.rows[4].case["forms"] == {"warpwave": "warpwave", "sdpa": "sdpa+autocast", "liger": "liger"}
    alone, turns = gpu.steps[1:11], gpu.steps[11:20]
    assert alone == [name for name in gpu.seconds for _ in range(2)]
    assert sorted(turns[::3]) == sorted(turns[:3]) == ["liger", "sdpa+autocast", "warpwave"]
    assert modeling_llama.apply_rotary_pos_emb is STOCK_ROTARY

    assert gpu.steps[20:] == ["sdpa", *["warpwave"] * 16]
    assert (gpu.made_under, gpu.fraction) == ([80, 80, 15, 15, 19, 19], 1)
    assert offloads == [False, False, True, False, True]
    assert [x["warpwave"] for x in values(report, "speed")] == [256, 256, 128, 128]
    assert [x["warpwave"] for x in values(report, "peak reserved")] == [11.5, 11.5, 18.5, 18.5]
    assert all(0 < x["warpwave"] < 10 for x in values(report, "gradients"))
    figures = ["11.500", "18.500", "0.019", "0.214", "3.200", "0.250", "2.000", "0.750"]
    assert verdicts(report) == list(zip(["met", "met", "missed", *["met"] * 5], figures, strict=True))
    assert "## Targets for an H100" in (tmp_path / "finetune.md").read_text()


def test_a_smaller_run_is_held_only_to_its_own_peers(gpu, bench):
    assert [words for words, *_ in targets.verdicts(bench("peers", layers=2).rows)] == [
        f"{what} over {peer}'s{end}"
        for peer in ("SDPA", "Liger")
        for what, end in (("speed,", ""), ("memory above the weights,", ", most"))
    ]


def test_going_past_the_cap_is_a_miss_and_lifts_the_cap(gpu, bench):
    gpu.gib["warpwave"] = 4.5
    report = bench("capped")
    assert [x["warpwave"].status for x in results(report, "speed")] == ["ok", "ok", "skipped", "skipped"]
    assert results(report, "speed")[2]["warpwave"].reason.endswith("Tried to allocate 2.00 GiB")
    assert verdicts(report)[:2] == [("met", "14.500"), ("missed", "-")]
    assert gpu.fraction == 1


def test_on_20_gib_the_check_shortens_and_peers_that_do_not_fit_say_so(gpu, bench):
    gpu.total, gpu.gib["sdpa"] = 19.5 * GIB, 8
    report = bench("peers")
    assert {row.case["checked_tokens"] for row in report.rows} == {32}
    assert values(report, "speed, in turns") == [{"warpwave": 128, "sdpa": None, "liger": TOKENS / 1.25}]
    assert "does not fit" in results(report, "speed, in turns")[0]["sdpa"].reason
    assert [verdict for verdict, _ in verdicts(report)[4:]] == ["incomplete", "incomplete", "met", "met"]


@pytest.mark.parametrize(("total", "reason"), [(14, "the check needs"), (17.5, "less than the cap")])
def test_a_card_smaller_than_the_cap_misses_nothing(gpu, bench, total, reason):
    gpu.total, gpu.gib["sdpa"] = total * GIB, 4
    report = bench()
    assert "does not fit" in results(report, "above weights")[0]["warpwave"].reason
    assert reason in results(report, "speed")[2]["warpwave"].reason
    assert [verdict for verdict, _ in verdicts(report)] == ["met", *["incomplete"] * 7]


def test_without_liger_it_is_skipped_with_the_reason(gpu, bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", None)
    (turns,) = results(bench("peers"), "speed, in turns")
    assert (turns["liger"].status, turns["warpwave"].value) == ("skipped", 128)
    assert "liger_kernel" in turns["liger"].reason


def test_a_peer_that_fails_in_turns_leaves_the_others_measured(gpu, bench, monkeypatch):
    def wall_seconds(work):
        gpu.gib["liger"] = 5 if len(gpu.steps) < 14 else 100
        return Gpu.wall_seconds(gpu, work)

    monkeypatch.setattr(gpu, "wall_seconds", wall_seconds)
    assert values(bench("peers"), "speed, in turns") == [{"warpwave": 128, "sdpa": 40, "liger": None}]


def test_one_wrong_gradient_fails_the_command_and_nothing_of_ours_is_timed(gpu, bench, monkeypatch, capsys):
    def halve_one(model):
        weight = model.get_base_model().model.layers[0].self_attn.k_proj.lora_A["default"].weight
        weight.register_hook(lambda grad: grad / 2 if gpu.steps[-1] == "warpwave" else grad)

    after_patching(monkeypatch, halve_one)
    report = bench(status=1)
    assert {(x.status, x.value) for row in report.rows for x in row.results.values() if x.ours} == {("wrong", None)}
    assert gpu.steps.count("warpwave") == 5
    assert "the gradient of model.layers.0.self_attn.k_proj.lora_A is off by 0.5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.set_attn_implementation("sdpa"), "reached warpwave 0 times"),
        (lambda model: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_patch_that_crashes_or_does_not_take_is_a_failure(gpu, bench, monkeypatch, change, reason):
    after_patching(monkeypatch, change)
    ours = results(bench("peers", status=1), "speed, one step")[0]["warpwave"]
    assert ours.status == "failed"
    assert reason in ours.reason


def test_the_check_sees_a_wrong_loss_a_missing_gradient_and_a_nan():
    job = job_of()
    right = job.probe(Contender(job.model()), TOKENS)
    name, gradient = next(iter(right.gradients.items()))
    assert check.compare(right, right, ours=True) == Result(True, error=0)
    wrong = [right._replace(loss=x) for x in (right.loss * 1.01, math.nan)]
    wrong += [right._replace(gradients=right.gradients | {name: gradient * x}) for x in (0, math.nan, 1.3)]
    assert [check.compare(x, right, ours=True).status for x in wrong] == ["wrong"] * 5


@pytest.mark.parametrize("fault", ["no rotary", "no update", "gate for up", "wrong norm"])
def test_the_check_sees_a_fault_in_each_part_that_is_patched(fault):
    job = job_of(layers=2)
    right, model = job.probe(Contender(job.model()), TOKENS), job.model()
    inner = model.get_base_model().model
    layer = inner.layers[1]
    if fault == "no rotary":
        inner.rotary_emb.inv_freq.zero_()
    elif fault == "no update":
        layer.mlp.down_proj.scaling["default"] = 0
    elif fault == "gate for up":
        layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj
    else:
        layer.input_layernorm = layer.post_attention_layernorm
    assert check.compare(job.probe(Contender(model), TOKENS), right, ours=True).status == "wrong"


@pytest.mark.parametrize("packed", [False, True])
def test_models_share_their_tensors_and_a_step_moves_only_the_adapters(device, packed):
    job = job_of(device, packed=packed)
    model, other = job.model(), job.model()
    assert [x.data_ptr() for x in model.parameters()] == [x.data_ptr() for x in other.parameters()]
    assert {x.device.type for x in [*model.parameters(), *model.buffers()]} == {device}
    assert sum(isinstance(x, QuantLinear) for x in model.modules()) == 7 * packed
    assert model.training
    assert any(getattr(x, "gradient_checkpointing", False) for x in model.modules())
    trained = {name: x.dtype for name, x in model.named_parameters() if x.requires_grad}
    assert [*trained.values()] == [torch.float32] * 14

    before = {name: x.clone() for name, x in model.named_parameters()}
    first = job.probe(Contender(model), TOKENS)
    job.step(Contender(other))
    assert {name for name, x in model.named_parameters() if not x.equal(before[name])} == trained.keys()
    assert [state["step"].item() for state in job.optimizer.state.values()] == [2] * 14
    assert all(x.norm() > 0 for x in first.gradients.values())
    job.restart()
    assert all(x.equal(before[name]) for name, x in model.named_parameters())
    assert not job.optimizer.state


def test_a_timed_step_that_is_not_finite_raises():
    job = job_of()
    next(iter(job.adapters.values())).data.fill_(math.nan)
    with pytest.raises(FloatingPointError):
        job.step(Contender(job.model()))


def test_no_rows_give_no_verdict_of_met():
    row = Row("peers", "", {"full_size": True}, "first loss", "nats", {})
    assert {verdict for _, verdict, *_ in targets.verdicts([row])} == {"incomplete"}


@pytest.mark.skipif(importlib.util.find_spec("liger_kernel") is None, reason="needs Liger Kernel")
@pytest.mark.gpu
def test_liger_itself_is_right_and_leaves_no_trace(device):
    job, names = job_of(device), dict(vars(modeling_llama))
    right, contender = job.probe(Contender(job.model()), TOKENS), liger.contender(job.model())
    for autocast in (False, True):
        assert (
            0 < check.compare(job.probe(contender._replace(autocast=autocast), TOKENS), right, ours=False).error < 0.1
        )
    assert vars(modeling_llama) == names
    with contender.context():
        assert modeling_llama.apply_rotary_pos_emb.__module__.startswith("liger_kernel")
        assert contender.model(input_ids=job.ids, labels=job.ids, use_cache=False).logits is None


@pytest.mark.gpu
def test_the_cap_is_real_and_is_lifted():
    real = card.Card(meter.Meter().device)
    real.empty()
    cap = torch.cuda.memory_reserved() + GIB // 4
    with real.capped(cap):
        assert real.room() == pytest.approx(cap, abs=2**20)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(cap + GIB // 4, dtype=torch.uint8, device="cuda")
    assert torch.empty(cap + GIB // 4, dtype=torch.uint8, device="cuda").is_cuda
    assert real.peak_reserved() > cap


@pytest.mark.gpu
@pytest.mark.slow
def test_finetune_on_the_gpu(bench):
    report = bench(tokens=256)
    assert all(row.results["warpwave"].value > 0 for row in report.rows)
    (above,) = values(report, "above weights")
    assert above["warpwave"] < above["sdpa"] < 2
    assert torch.cuda.get_per_process_memory_fraction() == 1
