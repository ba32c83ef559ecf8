"""A stored scene in PyBullet, which building and simulating share."""
