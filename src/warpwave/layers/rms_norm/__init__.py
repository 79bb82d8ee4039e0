"""RMSNorm, with the addition to the residual stream that comes before it."""
