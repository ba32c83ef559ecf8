"""The four sources of the gap between simulation and reality: their settings, and their ranges."""
