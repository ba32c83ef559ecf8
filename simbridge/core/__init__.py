"""Argument checks, credentials, pose arithmetic and imports of the user's code."""
