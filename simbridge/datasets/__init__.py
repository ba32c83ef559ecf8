"""Demonstrations on disk, as LeRobot data sets of version 3.0."""
