"""Surfaces from depth: the support, the fused mesh, and the objects with their shapes."""
