"""The fused loss is Transformers' loss, and the logits are never whole."""

import copy

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

from tests.compat.models import VOCAB
from tests.compat.patching.subjects import adapted, assert_follows, assert_same, batch, build, most_rows, step
from warpwave.compat.transformers import patch
from warpwave.layers.cross_entropy import ops

pytestmark = pytest.mark.filterwarnings("error:.*holds all its logits")


@pytest.fixture(autouse=True)
def pieces_of_five_rows(monkeypatch):
    monkeypatch.setattr(ops, "PIECE_BYTES", 5 * VOCAB * 4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "cohere"])
def test_no_tensor_has_a_logit_for_every_token(family, device):
    model, inputs = adapted(build(family, device)), batch(device)
    assert most_rows(model, inputs, VOCAB) == 22
    patch(model, attention=False)
    assert most_rows(model, inputs, VOCAB) == 5


def test_under_a_dispatch_mode_the_logits_are_held_with_a_warning(device):
    model, inputs = build("llama", device), batch(device)
    want = step(model, inputs)
    patch(model, attention=False)
    with FlopCounterMode(display=False), pytest.warns(UserWarning, match="holds all its logits"):
        assert_same(step(model, inputs), want)


@pytest.mark.parametrize("count", [40, torch.tensor(40)], ids=["int", "tensor"])
def test_the_count_of_an_accumulated_batch_divides_the_loss(count, device):
    assert_follows(build("llama", device), batch(device) | {"num_items_in_batch": count})


def test_labels_that_are_already_shifted(device):
    assert_follows(build("llama", device), batch(device) | {"shift_labels": batch(device)["labels"]})


def test_another_ignored_label(device):
    inputs = batch(device)
    assert_follows(build("llama", device), inputs | {"labels": inputs["labels"].clamp(min=-1), "ignore_index": -1})


def test_a_head_tied_to_the_embeddings(device):
    patched, _ = assert_follows(build("llama", device, tie_word_embeddings=True), batch(device))
    assert patched.lm_head.weight is patched.model.embed_tokens.weight


def test_a_vocabulary_resized_after_the_patch(device):
    model, inputs = build("llama", device), batch(device)
    patched = copy.deepcopy(model)
    patch(patched, attention=False)
    for each in (model, patched):
        torch.manual_seed(1)
        each.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    inputs["labels"][0, 3] = VOCAB + 2
    assert_same(step(patched, inputs), step(model, inputs))


def test_a_batch_with_no_labels_gives_zeros(device):
    model, inputs = build("llama", device), batch(device)
    patch(model, attention=False)
    inputs["labels"][:] = -100
    assert not any(x.any() for x in step(model, inputs).values())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("eval_logits", [False, True])
def test_when_logits_are_returned(training, eval_logits, device):
    model, inputs = build("llama", device).train(training), batch(device)
    want = model(**inputs)
    patch(model, attention=False, eval_logits=eval_logits)
    got = model(**inputs)
    torch.testing.assert_close(got.loss, want.loss)
    torch.testing.assert_close(got.logits, want.logits if eval_logits and not training else None, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(inputs["input_ids"]).logits, want.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(**inputs, return_dict=False)[0], want.loss)


class Shifted(hf.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.lm_head(self.model(input_ids).last_hidden_state) + torch.arange(VOCAB).to(input_ids.device) / 9
        return hf.modeling_outputs.CausalLMOutput(self.loss_function(logits, labels, VOCAB), logits)


def own_forward(model):
    model.__class__ = Shifted


def own_loss(model):
    model.loss_function = lambda logits, **kwargs: logits.square().mean()


def hooked_head(model):
    model.lm_head.register_forward_hook(lambda module, args, out: out - out.mean((0, 1)))


@pytest.mark.parametrize("change", [own_forward, own_loss, hooked_head])
def test_code_that_needs_the_logits_gets_them_with_a_warning(change, device):
    model, inputs = build("llama", device), batch(device)
    patched = copy.deepcopy(model)
    if change is not own_forward:
        patch(patched, attention=False)
    change(model), change(patched)
    if change is own_forward:
        patch(patched, attention=False)
    with pytest.warns(UserWarning, match="holds all its logits"):
        assert_same(step(patched, inputs), step(model, inputs))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer_accumulates_and_evaluates_as_it_does_unpatched(checkpointing, device, tmp_path):
    """The rows have unequal numbers of labels, so a mean of means would differ."""
    rows = [{name: x[0] for name, x in batch("cpu", rows=1).items()} for _ in range(8)]
    for index, row in enumerate(rows):
        row["labels"][:index] = -100
    model, runs = adapted(build("llama", device), task_type="CAUSAL_LM"), []
    patched = copy.deepcopy(model)
    patch(patched, mlp_tile=8, offload=checkpointing)
    for each in (patched, model):
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "num_train_epochs": 1}
        options |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no"}
        arguments = hf.TrainingArguments(
            tmp_path, gradient_checkpointing=checkpointing, dataloader_pin_memory=False, disable_tqdm=True, **options
        )
        trainer = hf.Trainer(each, arguments, train_dataset=rows)
        trainer.train()
        logs = [line[name] for line in trainer.state.log_history[:2] for name in ("loss", "grad_norm")]
        runs.append((logs, trainer.predict(rows).predictions, each.state_dict()))
    torch.testing.assert_close(*runs, atol=1e-4, rtol=1e-4)
