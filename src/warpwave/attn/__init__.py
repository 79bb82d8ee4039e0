"""Attention: `api` -> `problem` -> `plan` -> `ops` -> `execute` -> a backend."""
