"""Put a scene's static geometry and objects into PyBullet, with the manifest's physical values."""

from itertools import permutations
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError
from reconstruct.scene.manifest import Manifest, SceneObject, Support
from reconstruct.transforms import rigid
from simbridge.physics.bullet import BASE_LINK, Client, pybullet
from simbridge.poses import to_xyzw

# With PyBullet's own margin of 1 mm, objects hover that far above their support.
COLLISION_MARGIN = 1e-4

NO_SHAPE = -1


def add_static_geometry(client: Client, folder: Path, manifest: Manifest, visible: bool) -> list[int]:
    """The body of each support, followed by the background's if it has a collision mesh."""
    bodies = [_add_support(client, support) for support in manifest.supports]
    if manifest.background.collision is not None:
        path = folder / manifest.background.collision
        shapes = _load_shapes(client, path, path if visible else None, pybullet.GEOM_FORCE_CONCAVE_TRIMESH)
        bodies.append(client.createMultiBody(0, *shapes))
        _set_surface(client, bodies[-1], manifest.supports[0])
    return bodies


def add_objects(client: Client, folder: Path, manifest: Manifest, visible: bool) -> list[int]:
    return [_add_object(client, folder, entry, visible) for entry in manifest.objects]


def principal_frame(entry: SceneObject) -> tuple[np.ndarray, np.ndarray]:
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


def _add_support(client: Client, support: Support) -> int:
    half = np.array(support.size) / 2
    position, xyzw = to_xyzw(np.array(support.scene_from_support) @ rigid(translation=(0, 0, -half[2])))
    shape = client.createCollisionShape(pybullet.GEOM_BOX, halfExtents=half.tolist())
    body = client.createMultiBody(0, shape, NO_SHAPE, position, xyzw)
    _set_surface(client, body, support)
    return body


def _add_object(client: Client, folder: Path, entry: SceneObject, visible: bool) -> int:
    object_from_principal, moments = principal_frame(entry)
    shapes = _load_shapes(client, folder / entry.collision, folder / entry.mesh if visible else None)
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
    )
    _set_surface(client, body, entry)
    return body


def _load_shapes(client: Client, collision: Path, visual: Path | None, flags: int = 0) -> tuple[int, int]:
    try:
        with client.reading_files():
            solid = client.createCollisionShape(pybullet.GEOM_MESH, fileName=str(collision), flags=flags)
            if visual is None:
                return solid, NO_SHAPE
            return solid, client.createVisualShape(pybullet.GEOM_MESH, fileName=str(visual))
    except pybullet.error as error:
        raise InputError(
            f"PyBullet cannot read the meshes in {collision.parent}. Copy or build the scene again."
        ) from error


def _set_surface(client: Client, body: int, surface: Support | SceneObject) -> None:
    client.changeDynamics(
        body, BASE_LINK, lateralFriction=surface.friction.value, restitution=surface.restitution.value
    )
