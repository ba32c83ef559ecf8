"""The whole of it: what is carried over, in which order, and what is said of the rest."""

from pathlib import Path

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import ROBOT_PLACEMENT
from reconstruct.physics.settling import anchor_piles, settle_objects
from reconstruct.scene.manifest import Manifest, Robot
from reconstruct.scene.previous import PreviousScene
from simbridge.building.carryover.objects import carry_objects, carry_supports, repeat_drops
from simbridge.building.carryover.robot_and_cameras import carry_cameras, carry_robot, is_same_arm
from simbridge.building.carryover.scene_match import AlignedScene
from simbridge.editing.draft import Draft
from simbridge.scene import load_scene


def carry_over_edits(
    folder: Path, manifest: Manifest, robot: Robot, earlier: PreviousScene, keeps_robot: bool
) -> tuple[Manifest, Robot | None, list[str]]:
    """The new scene in `folder` with the work that went into the `earlier` one.

    Also gives the robot, if it is yet to be placed, and what could not be kept.
    """
    lost = [f"the changes that were made by hand to {name}" for name in earlier.changed_by_hand[:3]]
    if not earlier.is_revised:
        return manifest, robot, lost
    try:
        old = load_scene(earlier.folder, "cpu").manifest
    except InputError:
        return manifest, robot, ["the corrections and calibrations, since that scene is damaged"]
    draft = Draft(folder, manifest.model_copy(update={"robot": robot}))
    former = AlignedScene.align(draft, earlier.folder, old)
    lost += carry_objects(draft, former)
    lost += carry_robot(draft, former, keeps_robot)  # Some objects may turn out to be parts of it.
    lost += repeat_drops(draft, former)
    lost += carry_supports(draft, former)
    lost += carry_cameras(draft, former, same_arm := is_same_arm(draft, former))
    draft.manifest = anchor_piles(folder, draft.manifest)  # Repeated splits make objects that touch.
    if not former.same_shapes:
        draft.manifest = settle_objects(folder, draft.manifest, may_fall=frozenset(draft.entries))
    elif same_arm:
        return draft.manifest.with_warnings(*old.find_warnings(ROBOT_PLACEMENT)), None, lost
    return draft.manifest.model_copy(update={"robot": None}), draft.manifest.robot, lost
