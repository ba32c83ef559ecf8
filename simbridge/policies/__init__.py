"""The `Policy` protocol, one module per policy source, and the runner. `loaders.py` lists the sources."""

from simbridge.policies.scripted import ScriptedExpert

__all__ = ["ScriptedExpert"]
