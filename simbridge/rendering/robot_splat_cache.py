"""Keep the built-in robot's dots between processes, since painting them takes each two seconds."""

import io
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np

from cuda_kernels.caches import get_cache_home
from reconstruct.assets import mesh_splats as painting
from reconstruct.assets.mesh_splats import MeshSamples
from reconstruct.runtime.atomic_output import replace_file
from reconstruct.runtime.hashing import hash_file, hash_value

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
