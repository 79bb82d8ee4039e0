"""`patch`: the training kernels in a loaded model, one file for each part of it."""
