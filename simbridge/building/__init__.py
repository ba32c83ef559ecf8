"""Build a complete scene: the reconstruction, then the robot, the cameras and the report."""
