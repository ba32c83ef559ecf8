"""Splat, loss, optimiser and fusion kernels for the CPU and for CUDA. Internal: nothing is exported."""
