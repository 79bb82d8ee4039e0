"""Gradient checkpointing, whose method Transformers renamed after 5.17. It warns about the old name."""

from typing import Any


def enable(network: Any, options: dict[str, Any] | None = None) -> None:
    """`options` go to torch's `checkpoint`. None leaves them to Transformers."""
    (getattr(network, "activation_checkpointing_enable", None) or network.gradient_checkpointing_enable)(options)
