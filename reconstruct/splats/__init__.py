"""Gaussian splats: their files, seeds and training, their share-out among objects, and their light."""
