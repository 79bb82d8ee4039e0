"""The counterpart of `flash_attn.ops`, of which only the rotary kernel is here."""
