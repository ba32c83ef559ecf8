"""Put a scene's static geometry and objects into PyBullet, with the manifest's physical values."""

import tempfile
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import from_xyzw, rigid, to_xyzw
from reconstruct.physics.background_partition import mesh_sides
from reconstruct.physics.bullet import BASE_LINK, Client, pybullet
from reconstruct.scene.manifest import Manifest, SceneObject, Support
from reconstruct.scene.support_solids import support_pieces
from reconstruct.scene.triangles import write_obj
from reconstruct.scene.urdf import read_urdf

# With PyBullet's own margin of 1 mm, objects hover that far above their support.
COLLISION_MARGIN = 1e-4

NO_SHAPE = -1

# Strong enough that a gripper's fingers stay centred under any load that they can hold.
GEAR_FORCE = 200.0


def add_static_geometry(client: Client, folder: Path, manifest: Manifest, visible: bool) -> list[int]:
    """The body of each support, then those of the background's mesh, then the fixtures'."""
    bodies = [add_support(client, support) for support in manifest.supports]
    if manifest.background.collision is not None:
        for vertices, indices in mesh_sides(folder / manifest.background.collision, manifest.workspace):
            mesh = {"shapeType": pybullet.GEOM_MESH, "vertices": vertices, "indices": indices}
            solid = client.createCollisionShape(**mesh, flags=pybullet.GEOM_FORCE_CONCAVE_TRIMESH)
            bodies.append(
                client.createMultiBody(0, solid, client.createVisualShape(**mesh) if visible else NO_SHAPE)
            )
            _set_surface(client, bodies[-1], manifest.supports[0])
    return bodies + _add_fixtures(client, folder, manifest, visible)


def _add_fixtures(client: Client, folder: Path, manifest: Manifest, visible: bool) -> list[int]:
    bodies = []
    for entry in manifest.fixtures:
        shapes = _load_shapes(client, folder / entry.collision, folder / entry.mesh if visible else None)
        bodies.append(client.createMultiBody(0, *shapes, *to_xyzw(np.array(entry.scene_from_object))))
        client.changeDynamics(bodies[-1], BASE_LINK, collisionMargin=COLLISION_MARGIN)
        _set_surface(client, bodies[-1], entry)
    return bodies


def add_objects(
    client: Client, folder: Path, manifest: Manifest, visible: bool, scales: Sequence[float] = ()
) -> list[int]:
    """`scales` resize the rigid objects' shapes about their origins. Physical values stay as given."""
    return [
        _add_object(client, folder, entry, visible, scale)
        if entry.kind == "rigid"
        else _add_mechanism(client, folder, entry, visible)
        for entry, scale in zip(manifest.objects, scales or [1.0] * len(manifest.objects), strict=True)
    ]


def inertial_frame(client: Client, body: int) -> np.ndarray:
    """The frame whose pose PyBullet reports, in the object's own."""
    return from_xyzw(*client.getDynamicsInfo(body, BASE_LINK)[3:5])


def joint_numbers(client: Client, body: int) -> tuple[dict[str, int], dict[str, int]]:
    """PyBullet's number for each joint and for each link, by name."""
    infos = [client.getJointInfo(body, index) for index in range(client.getNumJoints(body))]
    links = {client.getBodyInfo(body)[0].decode(): BASE_LINK} | {info[12].decode(): info[0] for info in infos}
    return {info[1].decode(): info[0] for info in infos}, links


def link_poses(client: Client, body: int, links: Sequence[int]) -> np.ndarray:
    """(N, 4, 4). The base cannot be among them."""
    if not links:
        return np.zeros((0, 4, 4))
    states = client.getLinkStates(body, links, computeForwardKinematics=True)
    return from_xyzw([state[4] for state in states], [state[5] for state in states])


def load_urdf(client: Client, path: Path, pose: np.ndarray, fixed: bool, flags: int) -> int:
    try:
        with client.reading_files():
            return int(client.loadURDF(str(path), *to_xyzw(pose), useFixedBase=fixed, flags=flags))
    except pybullet.error as error:
        raise InputError(
            f"PyBullet cannot read {path} or its meshes. Copy or build the scene again."
        ) from error


def couple(client: Client, body: int, leader: int, follower: int, multiplier: float, offset: float) -> None:
    """Hold a joint at `multiplier` times another's position, plus `offset`."""
    origin = (0, 0, 0)
    gear = client.createConstraint(
        body, follower, body, leader, pybullet.JOINT_GEAR, (1, 0, 0), origin, origin
    )
    target = {"relativePositionTarget": offset} if offset else {}
    client.changeConstraint(gear, gearRatio=-multiplier, erp=0.5, maxForce=GEAR_FORCE, **target)


def _principal_frame(entry: SceneObject) -> tuple[np.ndarray, np.ndarray]:
    """`object_from_principal` and the moments about its axes. PyBullet reports poses of this frame."""
    inertia = np.array(entry.inertia.value)
    moments, axes = np.linalg.eigh(inertia)
    if entry.mass.value <= 0 or moments[0] <= 0:
        raise InputError(f"{entry.name} needs a positive mass and inertia. Mend them in scene.json.")
    # Of the equivalent frames take the nearest to the object's own, so PyBullet's poses look familiar.
    order = np.array(max(permutations(range(3)), key=lambda order: np.abs(axes[range(3), order]).sum()))
    axes = axes[:, order] * np.where(axes[range(3), order] < 0, -1, 1)
    axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])
    return rigid(axes, entry.center_of_mass.value), moments[order]


def add_support(client: Client, support: Support) -> int:
    """Add a support as one static body, whatever its outline, and return the body."""
    body = _add_box(client, support) if support.outline is None else _add_outlined_slab(client, support)
    _set_surface(client, body, support)
    return body


def _add_box(client: Client, support: Support) -> int:
    half = np.array(support.size) / 2
    position, xyzw = to_xyzw(np.array(support.scene_from_support) @ rigid(translation=(0, 0, -half[2])))
    shape = client.createCollisionShape(pybullet.GEOM_BOX, halfExtents=half.tolist())
    return int(client.createMultiBody(0, shape, NO_SHAPE, position, xyzw))


def _add_outlined_slab(client: Client, support: Support) -> int:
    """A hull's margin lies outside it, so the slab is lowered by that much to be level with a box."""
    pose = np.array(support.scene_from_support) @ rigid(translation=(0, 0, -COLLISION_MARGIN))
    with tempfile.TemporaryDirectory() as folder:  # PyBullet makes a compound of hulls only from a file.
        path = Path(folder, "support.obj")
        write_obj(path, support_pieces(support))
        body = int(client.createMultiBody(0, *_load_shapes(client, path, None), *to_xyzw(pose)))
    client.changeDynamics(body, BASE_LINK, collisionMargin=COLLISION_MARGIN)
    return body


def _add_object(client: Client, folder: Path, entry: SceneObject, visible: bool, scale: float) -> int:
    object_from_principal, moments = _principal_frame(entry)
    shapes = _load_shapes(client, folder / entry.collision, folder / entry.mesh if visible else None, scale)
    poses = (*to_xyzw(np.array(entry.scene_from_object)), *to_xyzw(object_from_principal))
    body = client.createMultiBody(entry.mass.value, *shapes, *poses)
    client.changeDynamics(
        body,
        BASE_LINK,
        mass=entry.mass.value,
        localInertiaDiagonal=moments.tolist(),
        linearDamping=0.0,
        angularDamping=0.0,
        collisionMargin=COLLISION_MARGIN,
        frictionAnchor=entry.friction_anchor,
    )
    _set_surface(client, body, entry)
    return body


def _add_mechanism(client: Client, folder: Path, entry: SceneObject, visible: bool) -> int:
    flags = pybullet.URDF_USE_INERTIA_FROM_FILE | (0 if visible else pybullet.URDF_IGNORE_VISUAL_SHAPES)
    body = load_urdf(client, folder / entry.urdf, np.array(entry.scene_from_object), entry.anchored, flags)
    tree, (joints, links) = read_urdf(folder / entry.urdf), joint_numbers(client, body)
    for link in links.values():
        client.changeDynamics(
            body, link, linearDamping=0.0, angularDamping=0.0, collisionMargin=COLLISION_MARGIN
        )
        _set_surface(client, body, entry, link)
    for name, position in tree.positions(entry.joints).items():
        joint = tree.joints[name]
        client.resetJointState(body, joints[name], position)
        # A motor that holds still with this force is the joint's friction.
        client.setJointMotorControl2(body, joints[name], pybullet.VELOCITY_CONTROL, force=joint.friction)
        if joint.mimic is not None:
            couple(client, body, joints[joint.mimic.leader], joints[name], *joint.mimic[1:])
    return body


def _load_shapes(client: Client, collision: Path, visual: Path | None, scale: float = 1.0) -> tuple[int, int]:
    mesh = {"shapeType": pybullet.GEOM_MESH, "meshScale": [scale] * 3}
    try:
        with client.reading_files():
            solid = client.createCollisionShape(**mesh, fileName=str(collision))
            if visual is None:
                return solid, NO_SHAPE
            return solid, client.createVisualShape(**mesh, fileName=str(visual))
    except pybullet.error as error:
        raise InputError(
            f"PyBullet cannot read the meshes in {collision.parent}. Copy or build the scene again."
        ) from error


def _set_surface(client: Client, body: int, surface: Support | SceneObject, link: int = BASE_LINK) -> None:
    client.changeDynamics(
        body, link, lateralFriction=surface.friction.value, restitution=surface.restitution.value
    )
