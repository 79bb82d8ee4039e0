"""Context parallelism: one sequence over the ranks of a process group. `warpwave.parallel` has the public names."""
