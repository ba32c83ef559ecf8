"""The pipeline's stages that read the `BuildConfig` or combine packages: fusion, splats and writing."""
