"""Gaussian splats: their file format, their seeds and their training."""
