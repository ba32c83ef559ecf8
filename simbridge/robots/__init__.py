"""Robot arms: their models, kinematics and control modes, and how an arm is imported from a URDF."""
