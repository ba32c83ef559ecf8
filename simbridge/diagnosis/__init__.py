"""Diagnose the sim-to-real gap: which sources a policy is sensitive to, and which one a real log shows."""
