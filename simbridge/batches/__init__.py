"""Unattended work: batches of builds, and studies that build, evaluate and correlate from one TOML file."""
