import pytest
import torch

from tests.bench.fakes import TINY_LLAMA, FakeMeter

pytest.importorskip("peft")
from warpwave.bench import step
from warpwave.compat.transformers import watch


@pytest.fixture(autouse=True)
def reference_backend(monkeypatch):
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")


def test_both_attentions_train_the_same_model_in_turn():
    used = []

    class Watching(FakeMeter):
        def wall_seconds(self, work):
            with watch() as seen:
                work()
            used.append(bool(seen.calls))
            return [0.5 if seen.calls else 1.0]

    loss, speed, memory = step.step_rows(Watching(), 1, 64, TINY_LLAMA)
    assert loss.results["reference"].value == pytest.approx(loss.results["sdpa"].value, rel=1e-3)
    assert loss.results["reference"].error < 0.05
    assert used == [True, False, False, True] * 2
    assert (speed.values(ours=True), speed.values(ours=False)) == ({"reference": 128}, {"sdpa": 64})
    assert memory.results["reference"].value == 3


def test_a_step_changes_the_adapters_of_every_projection_and_nothing_else():
    trainer = step.Trainer(torch.device("cpu"), 1, 64, TINY_LLAMA)
    before = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
    trainer.step()
    changed = [name for name, weight in trainer.model.named_parameters() if not weight.equal(before[name])]
    assert all("lora_" in name for name in changed)
    assert sum("lora_B" in name for name in changed) == 7
    assert any(getattr(x, "gradient_checkpointing", False) for x in trainer.model.modules())


def test_a_wrong_attention_is_not_timed(monkeypatch):
    real = step.Trainer.probe

    def probe(self, implementation):
        for layer in self.model.model.layers:
            layer.self_attn.scaling = -1.0 if implementation == "warpwave" else layer.self_attn.scaling
        return real(self, implementation)

    monkeypatch.setattr(step.Trainer, "probe", probe)
    _, speed, _ = step.step_rows(FakeMeter(), 1, 64, TINY_LLAMA)
    assert (speed.results["reference"].status, speed.results["reference"].value) == ("wrong", None)
    assert "gradients differ" in speed.results["reference"].reason
