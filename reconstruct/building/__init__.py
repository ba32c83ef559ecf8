"""The build function, which runs the pipeline and then replaces the output folder atomically."""
