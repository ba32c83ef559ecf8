"""Match a scene to the real robot and the real cameras."""
