"""The counterpart of `flash_attn.ops.triton`."""
