"""`warpwave bench decode`: a few queries against a long cache, timed inside graphs."""
