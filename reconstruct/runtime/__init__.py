"""Atomic output folders, the stage cache, hashing, progress, devices and reading text."""
