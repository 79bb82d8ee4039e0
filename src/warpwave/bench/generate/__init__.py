"""`warpwave bench generate`: a whole model, checked and then timed."""
