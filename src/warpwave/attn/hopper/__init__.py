"""Attention in Gluon, for sm90."""
