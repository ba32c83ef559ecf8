"""Shared helpers: argument checks, pose arithmetic, redaction, imports of user code and video writing."""
