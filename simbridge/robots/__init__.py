"""Arms: what the simulator knows of one, how that is worked out from a URDF, and its kinematics."""
