"""Meshes and URDFs that come from elsewhere: robots, and objects that were not scanned."""
