"""Policies: the built-in ones, and how a name or a callable becomes one."""
