"""Errors, warnings, units, rigid transforms and pinhole cameras, which every other package uses."""
