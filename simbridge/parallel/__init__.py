"""Processes that do a share of the work, on this machine or on a cluster."""
