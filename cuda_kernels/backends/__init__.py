"""The two ways of running the kernels, and the choice between them."""
