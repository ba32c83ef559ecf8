"""Gaussian splats: initialization, training, import, separation into objects, inpainting and lighting."""
