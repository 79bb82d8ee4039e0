"""Rotary position embedding of queries and keys, as one op."""
