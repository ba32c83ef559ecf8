"""Diagnose the sim-to-real gap: the error sources that hurt a policy, and the one behind a real log."""
