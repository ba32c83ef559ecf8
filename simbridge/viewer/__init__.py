"""The browser viewer of `simbridge view`, built on viser."""
