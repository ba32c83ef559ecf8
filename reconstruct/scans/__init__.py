"""Scans: one reader for each capture format, and the checks they share."""
