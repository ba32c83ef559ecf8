"""One module for each capture format. `formats.py` lists them, and `listing.py` checks what they find."""
