"""Many environments at once: physics in worker processes, and rendering in one batch."""
