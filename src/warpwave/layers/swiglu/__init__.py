"""SwiGLU, on the result of one product for gate and up."""
