"""Checkpoint formats, each read into the one packed form."""
