"""The output projection fused with cross-entropy, so that the logits of all tokens are never held at once."""
