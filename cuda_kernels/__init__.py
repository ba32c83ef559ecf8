"""Splat, shadow, loss, optimiser and fusion kernels for the CPU and for CUDA. All of it is internal."""
