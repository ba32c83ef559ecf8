"""Give the fingers their own friction with objects whose friction was fitted against a table.

PyBullet multiplies the frictions of two bodies, and has no value for a pair. A finger's friction is
therefore scaled for the object that is nearest to it.
"""

from collections.abc import Sequence

from reconstruct.physics.bullet import Client
from reconstruct.scene.manifest import SceneObject
from simbridge.sim.arm import Arm

MIN_FRICTION = 1e-3  # A smaller one cannot be scaled up to an object's grip.


class FingerFriction:
    def __init__(
        self, client: Client, arm: Arm, bodies: Sequence[int], entries: Sequence[SceneObject]
    ) -> None:
        """`entries` are as stored, so that an episode's change of a friction also changes the grip."""
        self._client, self._robot = client, arm.body
        self._factors = {body: _compute_factor(entry) for body, entry in zip(bodies, entries, strict=True)}
        is_needed = any(factor != 1 for factor in self._factors.values())
        links = sorted(set[int]().union(*arm.fingers)) if is_needed else []
        infos = {link: client.getDynamicsInfo(arm.body, link) for link in links}
        self._own_frictions = {link: (info[1], info[7]) for link, info in infos.items()}

    def update(self, max_distance: float) -> None:
        """Set each finger's friction for the nearest object within `max_distance` metres of it."""
        for link, (lateral, spinning) in self._own_frictions.items():
            nearby = [
                (point[8], factor)
                for body, factor in self._factors.items()
                for point in self._client.getClosestPoints(self._robot, body, max_distance, linkIndexA=link)
            ]
            _, factor = min(nearby, default=(0.0, 1.0))
            self._client.changeDynamics(
                self._robot, link, lateralFriction=factor * lateral, spinningFriction=factor * spinning
            )


def _compute_factor(entry: SceneObject) -> float:
    friction = entry.friction
    return 1.0 if friction.grip is None else friction.grip / max(friction.value, MIN_FRICTION)
