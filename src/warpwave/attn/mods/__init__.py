"""Score and mask functions: from Python, through a graph, to kernel code and its derivative."""
