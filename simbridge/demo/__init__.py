"""The demo: a generated scan with known shapes, built and used to rank policies."""
