"""What `warpwave bench` measures, and how. Only the command, its JSON and `results.read_report` are public."""
