"""Estimate, from the scan itself, how its color camera is placed and focused relative to its depth camera."""
