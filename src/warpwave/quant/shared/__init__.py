"""What the kernels of both GPU backends have in common."""
