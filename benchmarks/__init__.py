"""The benchmarks that `scripts/benchmark` runs. They are not installed with the project."""
