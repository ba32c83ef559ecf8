"""Policies: the built-in ones, and how a name or a callable becomes one."""

from simbridge.policies.scripted import ScriptedExpert

__all__ = ["ScriptedExpert"]
