"""The PyBullet wrapper, and the code that loads and settles a stored scene. The simulator uses both."""
