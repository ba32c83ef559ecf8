"""The demo, which generates a scan of known shapes, builds its scene and ranks policies in it."""
