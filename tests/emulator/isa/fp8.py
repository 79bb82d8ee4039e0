"""Conversions to and from the 8-bit floats."""
