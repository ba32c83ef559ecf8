"""Keep the built-in robot's dots between processes, since painting them takes each two seconds."""

import io
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np

from cuda_kernels.caches import cache_home
from reconstruct.assets import mesh_splats as painting
from reconstruct.assets.mesh_splats import Dots
from reconstruct.runtime.atomic_output import replace_file
from reconstruct.runtime.hashing import digest_of, file_digest

PAINTED_WITH = ("simbridge", "pybullet", "trimesh", "numpy", "pillow")
SOURCES = (
    *(Path(painting.__file__).with_name(name) for name in ("mesh_splats.py", "mesh_files.py")),
    Path(__file__).with_name("robot_splats.py"),
)


def kept(paint: Callable[[], dict[str, Dots]]) -> dict[str, Dots]:
    """A file that is damaged, or from other versions, is replaced. Without a cache, each process paints."""
    key = digest_of([*map(version, PAINTED_WITH), *map(file_digest, SOURCES)])
    # Damage is met with errors of many kinds, and the archive's checksums find all of it.
    with suppress(Exception), np.load(cache_home() / "panda.npz") as stored:
        if stored["key"] == key:
            rows = ([stored[f"{link}.{field}"] for field in Dots._fields] for link in stored["links"])
            dots = (
                Dots(points, normals, colors, float(spacing)) for points, normals, colors, spacing in rows
            )
            return dict(zip(stored["links"].tolist(), dots, strict=True))
    painted, content = paint(), io.BytesIO()
    arrays = {
        f"{link}.{name}": value for link, own in painted.items() for name, value in own._asdict().items()
    }
    np.savez(content, key=key, links=list(painted), **arrays)
    with suppress(OSError, RuntimeError):
        cache_home().mkdir(parents=True, exist_ok=True)
        replace_file(cache_home() / "panda.npz", content.getvalue())
    return painted
