"""`warpwave bench matmul`: the projections of Llama 3 at 4 bits, timed inside graphs."""
