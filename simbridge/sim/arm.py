from simbridge.sim.robot import SimulatedRobot

Arm = SimulatedRobot  # TRANSITION
