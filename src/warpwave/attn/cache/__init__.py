"""Attention against a cache of keys and values, contiguous or paged, and appending to one."""
