"""Run the pipeline into an output folder, which is replaced whole or not at all."""
