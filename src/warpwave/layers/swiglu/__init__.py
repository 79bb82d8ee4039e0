"""SwiGLU and its twin with GELU, on the results of the products for gate and up."""
