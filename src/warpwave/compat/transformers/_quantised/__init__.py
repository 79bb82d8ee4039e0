"""GPTQ, AWQ and compressed-tensors checkpoints in `from_pretrained`, on `QuantLinear`."""
