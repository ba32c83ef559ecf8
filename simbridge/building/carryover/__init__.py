"""Carry the corrections and calibrations of a scene over to the one that is built in its place."""
