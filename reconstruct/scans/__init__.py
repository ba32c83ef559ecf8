"""Read RGB-D scans: a reader for each capture format, and the validation that all formats share."""
