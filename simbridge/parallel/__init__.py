"""Worker pools on this machine or on a Ray cluster, and the scheduler that assigns jobs to them."""
