"""`python -m warpwave`, the same as the `warpwave` command."""

from warpwave.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
