"""Trained policies: their folder, their network, and running them. Nothing here needs a scene or PyBullet."""
