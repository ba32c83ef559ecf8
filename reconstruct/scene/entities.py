"""The entity table, which names every rigid body and joint of a scene and gives each body its index.

Body poses, splats and `View.ids` all use these indices. The order is: the background, the objects, the parts
of articulated objects, each robot's links, the fixtures, the distractors, and the supports. The background
and the objects therefore have the same indices whether or not there are robots.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from reconstruct.core.errors import unknown_name_error
from reconstruct.core.transforms import make_pose
from reconstruct.scene.manifest import Manifest, Robot, SceneObject
from reconstruct.scene.urdf import Joint, Urdf, read_urdf

# An "object" or a "robot" is the base link. Its other links are of kind "part" or "robot_link".
EntityKind = Literal[
    "background", "object", "part", "robot", "robot_link", "fixture", "distractor", "support"
]
ROBOT_KINDS: tuple[EntityKind, ...] = ("robot", "robot_link")

BACKGROUND_INDEX = 0
HIDDEN_POSE = make_pose(None, (0, 0, -1e3))


@dataclass(frozen=True, eq=False)
class Entity:
    """One rigid body: a whole object, or one link of an articulated object or a robot."""

    index: int
    kind: EntityKind
    name: str  # It is unique within its kind. A link other than the base is called "owner/link".
    stored_pose: np.ndarray = field(repr=False)  # In the scene frame, or for a part in its object's frame.
    base: "Entity | None" = field(default=None, repr=False)  # The base link, if this is another link.
    entry: SceneObject | None = field(default=None, repr=False)  # Set for objects, parts and fixtures.
    robot: Robot | None = field(default=None, repr=False)  # Set for every link of a robot.
    splats: str = ""  # The file with its splats, relative to the scene folder, if it has one.
    visual: str | None = None  # The file with the mesh that is drawn in place of its splats.
    tree: Urdf | None = field(default=None, repr=False)  # The URDF of an articulated object or a robot.
    link: str = ""  # Its name in `tree`.

    @property
    def root(self) -> "Entity":
        """The object or robot that this link belongs to, or else the entity itself."""
        return self.base or self

    @property
    def joint(self) -> Joint | None:
        """The joint that connects this link to its parent, or None for a base."""
        return self.tree.chain_to(self.link)[-1] if self.tree and self.base else None


class EntityTable:
    """The entities of one scene, in order.

    `robots` maps each robot's name to its manifest entry and URDF. Only these robots get entities, whatever
    the manifest's `robot` is. `distractor_count` reserves entities for the distractors of an episode.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        robots: Mapping[str, tuple[Robot, Urdf]] | None = None,
        distractor_count: int = 0,
    ) -> None:
        self.folder = folder
        self.manifest = manifest
        self._entities: list[Entity] = []
        self._add("background", "background", np.eye(4), splats=manifest.background.splats)
        objects = [self._add_object("object", entry) for entry in manifest.objects]
        for base, entry in zip(objects, manifest.objects, strict=True):
            for part in entry.parts:
                self._add_link("part", base, part.link, part.object_from_part, part.splats, part.visual)
        for name, (robot, tree) in (robots or {}).items():
            self._add_robot(name, robot, tree)
        for entry in manifest.fixtures:
            self._add_object("fixture", entry)
        for number in range(distractor_count):
            self._add("distractor", f"distractor_{number}", HIDDEN_POSE)
        for support in manifest.supports:
            self._add("support", support.name, support.scene_from_support)
        self._stored_poses = np.array([entity.stored_pose for entity in self])
        self._parts = self.of_kind("part")

    def __len__(self) -> int:
        return len(self._entities)

    def __iter__(self) -> Iterator[Entity]:
        return iter(self._entities)

    def __getitem__(self, index: int) -> Entity:
        return self._entities[index]

    def of_kind(self, *kinds: EntityKind) -> list[Entity]:
        """Return the entities of these kinds, in the table's order."""
        return [entity for entity in self._entities if entity.kind in kinds]

    def indices(self, *kinds: EntityKind) -> list[int]:
        """Return the indices of the entities of these kinds, in rising order."""
        return [entity.index for entity in self.of_kind(*kinds)]

    def find(self, kind: EntityKind, name: str) -> Entity:
        """Return the entity of this kind and name, or raise an `InputError` that lists the known names."""
        by_name = {entity.name: entity for entity in self.of_kind(kind)}
        if name not in by_name:
            raise unknown_name_error(kind.replace("_", " "), str(name), by_name)
        return by_name[name]

    def links_of(self, base: Entity) -> list[Entity]:
        """Return the entity `base` of an object or a robot, followed by its other links, parents first."""
        return [entity for entity in self._entities if entity.root is base]

    def joints(self) -> dict[str, Entity]:
        """Return the child link of each movable joint, keyed by "owner/joint"."""
        return {
            f"{entity.root.name}/{entity.joint.name}": entity
            for entity in self._entities
            if entity.joint is not None and entity.joint.kind != "fixed"
        }

    def instance_ids(self) -> np.ndarray:
        """Return the lookup table from an entity's index to its label in a segmentation image.

        Every link has the index of its object or robot. Fixtures and supports count as background.
        """
        labels = np.array([entity.root.index for entity in self], np.int32)
        labels[self.indices("fixture", "support")] = BACKGROUND_INDEX
        return labels

    def poses(self, moved: Mapping[int, np.ndarray] | None = None) -> np.ndarray:
        """Return the pose of every entity in the scene frame, with shape (..., entities, 4, 4).

        `moved` gives (..., 4, 4) poses by entity index. The other entities are at their stored poses, except
        that parts follow their object, and robots and distractors are hidden.
        """
        moved = moved or {}
        batch_shape = np.broadcast_shapes(*{pose.shape[:-2] for pose in moved.values()})
        poses = np.tile(self._stored_poses, (*batch_shape, 1, 1, 1))
        for index, pose in moved.items():
            poses[..., index, :, :] = pose
        for part in self._parts:
            if part.index not in moved:
                poses[..., part.index, :, :] = poses[..., part.root.index, :, :] @ part.stored_pose
        return poses

    def _add(self, kind: EntityKind, name: str, stored_pose: Any, **fields: Any) -> Entity:
        entity = Entity(len(self), kind, name, np.array(stored_pose), **fields)
        self._entities.append(entity)
        return entity

    def _add_object(self, kind: EntityKind, entry: SceneObject) -> Entity:
        tree = read_urdf(self.folder / entry.urdf) if entry.kind == "articulated" else None
        link = tree.base if tree else ""
        pose = entry.scene_from_object
        files = {"splats": entry.splats, "visual": entry.visual}
        return self._add(kind, entry.name, pose, entry=entry, tree=tree, link=link, **files)

    def _add_robot(self, name: str, robot: Robot, tree: Urdf) -> None:
        splats = robot.splats.get(tree.base, "")
        base = self._add("robot", name, HIDDEN_POSE, robot=robot, splats=splats, tree=tree, link=tree.base)
        for joint in tree.joints.values():
            self._add_link("robot_link", base, joint.child, HIDDEN_POSE, robot.splats.get(joint.child, ""))

    def _add_link(
        self,
        kind: EntityKind,
        base: Entity,
        link: str,
        stored_pose: Any,
        splats: str,
        visual: str | None = None,
    ) -> None:
        shared = {"entry": base.entry, "robot": base.robot, "tree": base.tree, "visual": visual}
        self._add(kind, f"{base.name}/{link}", stored_pose, base=base, link=link, splats=splats, **shared)
