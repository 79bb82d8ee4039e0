"""Arithmetic shared by every attention kernel. Helpers that create no tensors serve Triton and Gluon alike."""
