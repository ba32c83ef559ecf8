"""CPU and CUDA kernels for splat rasterization, shadows, losses, Adam and TSDF fusion. All are internal."""
