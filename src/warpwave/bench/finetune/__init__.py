"""`warpwave bench finetune`: whole LoRA steps of a patched model, beside its peers and with memory capped."""
