"""Language models on top of the kernels. Everything here needs the `models` extra."""
