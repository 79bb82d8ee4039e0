"""The `warpwave` command: one module for each subcommand."""
