"""Splats of a robot's links: from the scan if it showed the robot, and else painted on its meshes."""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import trimesh

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.installation import get_cache_home
from reconstruct.assets import mesh_splats as painting
from reconstruct.assets.mesh_files import read_link_meshes
from reconstruct.assets.mesh_splats import MeshSamples, sample_meshes
from reconstruct.core.transforms import invert
from reconstruct.runtime.atomic_output import replace_file
from reconstruct.runtime.hashing import hash_file, hash_value
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.manifest import Light, Support
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.supports import make_support_mesh
from simbridge.robots.model import PANDA, RobotModel, load_robot_model, make_stand

CACHE_KEY_PACKAGES = ("simbridge", "pybullet", "trimesh", "numpy", "pillow")
CACHE_KEY_FILES = (
    *(Path(painting.__file__).with_name(name) for name in ("mesh_splats.py", "mesh_files.py")),
    Path(__file__).with_name("robot_splats.py"),
)


def cache_panda_samples(paint: Callable[[], dict[str, MeshSamples]]) -> dict[str, MeshSamples]:
    """A file that is damaged, or from other versions, is replaced. Without a cache, each process paints."""
    key = hash_value([*map(version, CACHE_KEY_PACKAGES), *map(hash_file, CACHE_KEY_FILES)])
    # Damage is met with errors of many kinds, and the archive's checksums find all of it.
    with suppress(Exception), np.load(get_cache_home() / "panda.npz") as stored:
        if stored["key"] == key:
            rows = ([stored[f"{link}.{field}"] for field in MeshSamples._fields] for link in stored["links"])
            dots = (
                MeshSamples(points, normals, colors, float(spacing))
                for points, normals, colors, spacing in rows
            )
            return dict(zip(stored["links"].tolist(), dots, strict=True))
    painted, content = paint(), io.BytesIO()
    arrays = {
        f"{link}.{name}": value for link, own in painted.items() for name, value in own._asdict().items()
    }
    np.savez(content, key=key, links=list(painted), **arrays)
    with suppress(OSError, RuntimeError):
        get_cache_home().mkdir(parents=True, exist_ok=True)
        replace_file(get_cache_home() / "panda.npz", content.getvalue())
    return painted


# The distance between splats grows with the size of the link: the wrist camera sees the small ones close up.
SPLATS_PER_LINK = 2400
MIN_SPLATS_PER_ROBOT = 26_000  # At least, however few its links.
SPLATS_PER_STAND = 4000
STAND_COLOR = (0.45, 0.46, 0.48)


def make_link_splats(
    entities: EntityTable, postures: Mapping[str, Mapping[str, np.ndarray]]
) -> dict[int, Gaussians]:
    """Return the splats of every robot link in its own frame, by entity index.

    Args:
        entities: The table that holds the robots. A base link's splats include its robot's stand.
        postures: For each robot by name, the `scene_from_link` for which each of its links is lit.
    """
    folder, light = entities.folder, entities.manifest.light
    splats = {}
    for base in entities.of_kind("robot"):
        assert base.robot is not None
        model, posture = load_robot_model(folder, base.robot), postures[base.name]
        for entity in entities.links_of(base):
            if entity.splats:
                splats[entity.index] = read_ply(folder / entity.splats)
            else:
                splats[entity.index] = get_link_samples(model)[entity.link].to_splats(
                    posture[entity.link], light
                )
        if (stand := make_stand(base.robot, model)) is not None:
            stand_splats = _paint_stand(stand, posture[base.link], light)
            splats[base.index] = concatenate([splats[base.index], stand_splats])
    return splats


def paint_mesh(mesh: trimesh.Trimesh, color: Sequence[float], count: int) -> MeshSamples:
    """Sample about `count` surface points of one color on a mesh."""
    dots = sample_meshes([mesh], count)
    return dots._replace(colors=np.broadcast_to(color, dots.colors.shape))


def _paint_stand(stand: Support, scene_from_link: np.ndarray, light: Light | None) -> Gaussians:
    """Return the stand's splats in the frame of the link that stands on it."""
    mesh = trimesh.Trimesh(*make_support_mesh(stand))
    mesh.apply_transform(invert(scene_from_link) @ stand.scene_from_support)
    return paint_mesh(mesh, STAND_COLOR, SPLATS_PER_STAND).to_splats(scene_from_link, light)


@cache
def get_link_samples(model: RobotModel) -> dict[str, MeshSamples]:
    return cache_panda_samples(lambda: _sample_links(model)) if model == PANDA else _sample_links(model)


def _sample_links(model: RobotModel) -> dict[str, MeshSamples]:
    meshes = {link: read_link_meshes(model.tree, link) for link in model.tree.links}
    count = max(SPLATS_PER_LINK, MIN_SPLATS_PER_ROBOT // max(sum(map(bool, meshes.values())), 1))
    return {link: sample_meshes(own, count) for link, own in meshes.items()}
