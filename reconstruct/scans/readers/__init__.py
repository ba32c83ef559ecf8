"""One reader for each capture format. `formats.py` registers them, and `listing.py` checks their frames."""
