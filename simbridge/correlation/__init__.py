"""Sim-to-real correlation: read results tables, compute agreement metrics, and predict real success."""
