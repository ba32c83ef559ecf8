"""Corrections to a stored scene: adding, extracting, merging and splitting objects, and setting values."""
