"""`warpwave bench dropins`: what the drop-ins add to a call, and the speed of attention in JAX."""
