"""What `scripts/benchmark` runs. It is not installed with the project."""
