"""Atomic output folders, locks, the stage cache, hashing, progress, devices, threads and text files."""
