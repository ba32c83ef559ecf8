"""Calibration of a scene against real images: the robot's base pose, camera extrinsics and color response."""
