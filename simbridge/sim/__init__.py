"""The scene and the robot in PyBullet."""
