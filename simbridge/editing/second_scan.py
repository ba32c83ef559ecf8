"""Open a second scan that a correction names, as a scene of its own."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reconstruct.building.build import build
from reconstruct.scene.reader import MANIFEST_NAME, read_manifest
from simbridge.editing.draft import Draft


@contextmanager
def open_second_scan(draft: Draft, path: Path) -> Iterator[Draft]:
    """Yield the scene at `path` for reading. A scan is first built, at the quality of `draft`.

    The second scene has a frame of its own, in which its main support is at z = 0.

    Raises:
        InputError: `path` is neither a scene nor a scan that can be built.
    """
    if (path / MANIFEST_NAME).is_file():
        yield Draft(path, read_manifest(path))
        return
    with tempfile.TemporaryDirectory() as folder:
        scene = build(path, Path(folder, "scene"), draft.manifest.built_from.quality)
        yield Draft(scene, read_manifest(scene))
