"""The physics simulation: the world, its robots, their action spaces and actuators, and collision checks."""
