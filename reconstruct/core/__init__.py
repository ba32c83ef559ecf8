"""Errors, warnings, rigid transforms and camera models, which every other package uses."""
