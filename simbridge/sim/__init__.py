"""The simulation: a world, its robots, their action spaces and their actuators."""
