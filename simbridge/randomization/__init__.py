"""Domain randomization: its parameters, their ranges, each episode's values, and ADR.

The values are applied in these modules:
    `domain_params`: friction, restitution, mass, size and the robot's base pose.
    `simbridge.sim.layout_randomization`: the poses of objects and fixtures, and distractors.
    `simbridge.sim.actuators`: delay, backlash and the other motor errors.
    `simbridge.rendering.visual_randomization` and `sensor_noise`: colors, lighting and camera errors.
"""
