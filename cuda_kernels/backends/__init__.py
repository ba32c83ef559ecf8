"""The CPU and CUDA backends, which launch the kernels, and their common interface."""
