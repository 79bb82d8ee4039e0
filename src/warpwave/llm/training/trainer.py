"""Optimizer steps and held-out losses, and the state that one step leaves to the next."""

from collections.abc import Iterable, Mapping

import torch
from peft import PeftModel
from torch import Tensor, nn

from warpwave.llm.settings import Settings
from warpwave.llm.training import parallel
from warpwave.llm.training.advice import advised
from warpwave.llm.training.data import Batch
from warpwave.llm.training.dealing import Share, deal
from warpwave.llm.training.team import Team

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Trainer:
    """Every process calls the same methods, with the same batches, and works on its own rows of them."""

    def __init__(self, adapted: PeftModel, settings: Settings, team: Team) -> None:
        self.adapted, self._settings, self._team = adapted, settings, team
        self._parameters = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
        self._optimizer = torch.optim.AdamW(self._parameters.values(), weight_decay=0.0, fused=True)
        self._model = parallel.replicate(adapted, team) if team.grouped and settings.parallel == "ddp" else adapted

    def backward(self, batch: Batch) -> float:
        """Leave in the adapter the gradient of the mean loss over the batch's targets, and return that loss."""
        self._model.train()
        *earlier, last = self._shares(batch)
        with parallel.accumulating(self._model):
            losses = [self._backward(share) for share in earlier]
        losses.append(self._backward(last))
        return self._team.total([float(sum(losses))])[0]

    def update(self, rate: float) -> None:
        norm = parallel.whole(torch.nn.utils.clip_grad_norm_(self._parameters.values(), 1.0))
        if not norm.isfinite():  # The loss may be finite, and the spoilt adapter would replace a sound checkpoint.
            raise ValueError(f"the gradient became {norm.item()}, so no adapter was saved; try a lower learning rate")
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def mean_loss(self, batches: Iterable[Batch]) -> float:
        self.adapted.eval()
        total, targets = 0.0, 0
        for batch in batches:
            with advised("held out", self._settings):
                loss = sum(self._loss(self.adapted, share).item() * share.weight for share in self._shares(batch))
            total, targets = total + loss * batch.targets, targets + batch.targets
        parallel.release(self.adapted)
        return self._team.total([total])[0] / targets

    def weights(self) -> dict[str, Tensor]:
        """The whole adapter, on the CPU."""
        return {name: parallel.whole(weight) for name, weight in self._parameters.items()}

    def state(self) -> dict[str, Tensor]:
        """The adapter, the optimizer and every process's random generators, whole and on the CPU."""
        tensors = {f"adapter/{name}": weight for name, weight in self.weights().items()}
        for name, weight in self._parameters.items():
            kept = self._optimizer.state.get(weight, {})  # Nothing, for a weight that has had no gradient.
            tensors |= {f"{kind}/{name}": parallel.whole(kept[kind]) for kind in sorted(kept)}
        generators = {"cpu": torch.get_rng_state()}
        if self._team.device.type == "cuda":
            generators["cuda"] = torch.cuda.get_rng_state(self._team.device)
        return tensors | {f"random/{kind}": torch.stack(self._team.gather(own)) for kind, own in generators.items()}

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Go back to a `state()`."""
        saved = {name.removeprefix("adapter/"): x.shape for name, x in tensors.items() if name.startswith("adapter/")}
        if saved != {name: weight.shape for name, weight in self._parameters.items()}:
            raise ValueError("cannot resume: this Transformers or PEFT gives the model other layers than the run had")
        optimizer = self._optimizer.state_dict()
        for index, (name, weight) in enumerate(self._parameters.items()):
            weight.copy_(parallel.placed_like(weight, tensors[f"adapter/{name}"]))
            if (step := tensors.get(f"step/{name}")) is not None:
                moments = {kind: parallel.placed_like(weight, tensors[f"{kind}/{name}"]) for kind in _MOMENTS}
                optimizer["state"][index] = {"step": step.clone(), **moments}
        self._optimizer.load_state_dict(optimizer)
        # A generator reads a tensor's storage from its start, whatever the offset of a view.
        torch.set_rng_state(tensors["random/cpu"][self._team.rank].clone())
        if self._team.device.type == "cuda":
            torch.cuda.set_rng_state(tensors["random/cuda"][self._team.rank].clone(), self._team.device)

    def _shares(self, batch: Batch) -> list[Share]:
        return deal(batch, self._settings.batch, self._team.rank, self._team.size)

    def _backward(self, share: Share) -> Tensor:
        # The weight is applied here, and not through `num_items_in_batch`, which some models ignore.
        loss = self._loss(self._model, share).double() * share.weight
        (loss * self._team.size).backward()  # DDP and FSDP take the mean over processes.
        return loss.detach()

    def _loss(self, model: nn.Module, share: Share) -> Tensor:
        inputs = {name: column.to(self._team.device) for name, column in share.rows._asdict().items()}
        # With a cache, Transformers' own attention implementations stop keeping packed documents apart.
        return model(**inputs, use_cache=False).loss
