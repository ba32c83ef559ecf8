"""Collect demonstrations, and read and write them as LeRobot data sets of version 3.0."""
