"""What every op needs to run: the target, the choice of backend, and launching."""
