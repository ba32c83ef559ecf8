"""Bake the meshes of a robot or an object, and keep them in a disk cache, since baking takes seconds."""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cuda_kernels.installation import get_cache_home
from cuda_kernels.meshes import Mesh
from cuda_kernels.shadows import ShadowCaster
from reconstruct.assets.mesh_baking import bake_mesh, find_materials
from reconstruct.runtime.atomic_output import replace_file
from reconstruct.runtime.hashing import hash_file, hash_value
from reconstruct.scene.shadow_casters import fit_shadow_casters

if TYPE_CHECKING:
    from trimesh import Trimesh

CACHE_KEY_PACKAGES = ("simbridge", "trimesh", "numpy", "pillow")
CACHE_KEY_MODULES = (
    *(f"reconstruct.assets.{name}" for name in ("mesh_baking", "mesh_files", "mesh_levels", "mesh_textures")),
    *("cuda_kernels.meshes", "reconstruct.scene.shadow_casters", __name__),
)
OBJECT_GLOSS = 0.4
MAX_CACHE_BYTES = 500_000_000


class BakedModel(NamedTuple):
    """The drawable parts of a model, by name. A part without any surface is left out."""

    meshes: dict[str, Mesh]
    casters: dict[str, ShadowCaster]  # One around each whole part.
    palette: np.ndarray  # (M, 3): the color of each material


def load_baked_model(
    files: Sequence[Path], gloss: float, read_parts: Callable[[], Mapping[str, Sequence["Trimesh"]]]
) -> BakedModel:
    """Return the model that `read_parts` reads from `files`, from the cache if it is there and undamaged.

    Without a writable cache, each process bakes the model.
    """
    name = f"{hash_value([_hash_code(), gloss, *map(hash_file, files)])}.npz"
    # A damaged file raises errors of many types. The archive's checksums detect all damage.
    with suppress(Exception), np.load(get_cache_home() / "meshes" / name) as stored:
        return _unpack_model(stored)
    model = _bake_model(read_parts(), gloss)
    content = io.BytesIO()
    np.savez(content, **_pack_model(model))
    with suppress(OSError, RuntimeError):
        folder = get_cache_home() / "meshes"
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / name, content.getvalue())
        _remove_oldest(folder)
    return model


def load_object_mesh(path: Path) -> Mesh:
    """Return the drawable form of an added object's mesh file."""

    def read_parts() -> dict[str, list["Trimesh"]]:
        from reconstruct.assets.mesh_files import read_meshes

        return {"body": read_meshes(path)}

    return load_baked_model([path], OBJECT_GLOSS, read_parts).meshes["body"]


@cache
def _hash_code() -> str:
    sources = [Path(str(spec.origin)) for spec in map(find_spec, CACHE_KEY_MODULES) if spec is not None]
    return hash_value([*map(version, CACHE_KEY_PACKAGES), *map(hash_file, sources)])


def _bake_model(parts: Mapping[str, Sequence["Trimesh"]], gloss: float) -> BakedModel:
    from reconstruct.assets.mesh_files import get_vertex_colors  # It loads trimesh, which is slow to load.

    positions, colors, casters = {}, {}, {}
    for name, meshes in parts.items():
        if meshes:
            positions[name] = np.concatenate([mesh.vertices[mesh.faces] for mesh in meshes])
            colors[name] = np.concatenate([get_vertex_colors(mesh)[mesh.faces] for mesh in meshes])
            points = positions[name].reshape(-1, 3)
            (casters[name],) = fit_shadow_casters(np.concatenate([points, points[:1]]), cuts=0)
    if not positions:
        return BakedModel({}, {}, np.zeros((0, 3)))
    palette = find_materials(np.concatenate([*positions.values()]), np.concatenate([*colors.values()]))
    baked = {name: bake_mesh(positions[name], colors[name], palette, gloss) for name in positions}
    return BakedModel(baked, casters, palette)


def _pack_model(model: BakedModel) -> dict[str, Any]:
    arrays: dict[str, Any] = {"names": np.array(list(model.meshes), str), "palette": model.palette}
    for number, (name, mesh) in enumerate(model.meshes.items()):
        center, radius, inner_radius, planes = model.casters[name]
        arrays[f"{number}.caster"] = np.hstack([center, radius, inner_radius, planes.ravel()])
        arrays |= {f"{number}.{field}": value for field, value in vars(mesh).items()}
    return arrays


def _unpack_model(stored: Mapping[str, np.ndarray]) -> BakedModel:
    meshes, casters = {}, {}
    for number, name in enumerate(stored["names"].tolist()):
        meshes[name] = Mesh(*(stored[f"{number}.{field.name}"] for field in fields(Mesh)))
        values = stored[f"{number}.caster"]
        casters[name] = ShadowCaster(
            values[:3], float(values[3]), float(values[4]), values[5:].reshape(-1, 4)
        )
    return BakedModel(meshes, casters, stored["palette"])


def _remove_oldest(folder: Path) -> None:
    total = 0
    for path in sorted(folder.glob("*.npz"), key=lambda path: -path.stat().st_mtime):
        if total > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
        else:
            total += path.stat().st_size
