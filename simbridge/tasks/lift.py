"""Lift: hold the target up between both fingers, with its lowest point 5 cm above where it stood."""

import numpy as np

from simbridge.core.poses import raised
from simbridge.tasks.expert import Expert
from simbridge.tasks.handling import read_contacts
from simbridge.tasks.pick_expert import PickExpert
from simbridge.tasks.picking import HEIGHT, Picking, is_gripped, is_lifted, rise
from simbridge.tasks.task import Start


class Lift(Picking):
    name = "lift"
    version = 2
    seconds = 30
    training_seconds = 8
    room_needed = "room for the hand to come down on a grasp"

    @property
    def instruction(self) -> str:
        return f"pick up {self.target.name}"

    def propose(self, rng: np.random.Generator, joints: np.ndarray, spread: float) -> Start | None:
        if (pose := self.target.scatter(rng, spread)) is not None:
            for tool, opening, _ in self.picks(joints, pose):
                return Start(joints, pose, self.target.center_at(raised(pose, HEIGHT)), tool, opening)
        return None

    def achieved(self, start: Start) -> bool:
        return is_lifted(self.world, self.target, start)

    def shortcut(self, start: Start) -> str:
        is_up = rise(self.target, start) >= HEIGHT and is_gripped(self.world, self.target)
        return "the target rests on something else" if is_up and not self.achieved(start) else ""

    def progress(self, start: Start) -> float:
        """A third each for getting to the object, gripping it and raising it."""
        if is_gripped(self.world, self.target):
            held = read_contacts(self.world, self.target).held
            return (2 + max(0.0, rise(self.target, start)) / HEIGHT) / 3 if held else 2 / 3
        return self.nearness(start) / 3

    def expert(self, start: Start) -> Expert:
        return PickExpert(self.world, self.target, start)
