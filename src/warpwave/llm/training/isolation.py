"""Proof, on the loaded model, that packing is safe: each token depends only on earlier ones of its own document."""

import torch

_DOCUMENT = 8  # tokens


def check_isolation(network: torch.nn.Module, embedding: torch.nn.Module, device: torch.device) -> None:
    """Raise if predictions in the middle of a packed row have any gradient in tokens that they must not see.

    Recurrent and convolutional layers, and attention that ignores `position_ids`, fail this; so do encoders.
    """
    embedded: list[torch.Tensor] = []

    def track(_module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # Some models scale their embeddings in place.

    index = torch.arange(2 * _DOCUMENT, device=device)[None]
    probed = _DOCUMENT + _DOCUMENT // 2
    with embedding.register_forward_hook(track):
        logits = network(input_ids=index, position_ids=index % _DOCUMENT, use_cache=False).logits
    logits[0, _DOCUMENT : probed + 1].float().logsumexp(-1).sum().backward(inputs=embedded[:1])
    gradient = embedded[0].grad
    assert gradient is not None
    if not gradient.isfinite().all():
        raise ValueError("the model gives gradients that are not finite before any training: its weights are damaged")
    seen = gradient[0].ne(0).any(dim=-1)
    if seen[probed + 1 :].any():
        raise ValueError("the model's tokens see later ones; only causal language models can be fine-tuned")
    if seen[:_DOCUMENT].any():
        raise NotImplementedError("this model lets one packed document see the one before it, so it cannot be trained")
