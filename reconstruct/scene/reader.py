"""Open a scene folder."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from pydantic import ValidationError

from reconstruct.core.errors import InputError, check_version
from reconstruct.scene.manifest import FORMAT_VERSION, Manifest
from reconstruct.scene.triangles import Triangles

MANIFEST_NAME = "scene.json"
OBJ_TAIL_BYTES = 65_536


def read_manifest(folder: Path) -> Manifest:
    """The checked manifest of a scene, all of whose files are there."""
    path = folder / MANIFEST_NAME
    if not path.is_file():
        problem = f"has no {MANIFEST_NAME}" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {problem}. Give a scene folder, as made by `simbridge build`.")
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend it or build the scene again.") from error
    if not isinstance(fields, dict) or "format_version" not in fields:
        raise InputError(f"{path} has no format_version. Mend it or build the scene again.")
    check_version(path, fields["format_version"], FORMAT_VERSION)
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"])
        problem = ": ".join(filter(None, [place, first["msg"].removeprefix("Value error, ")]))
        raise InputError(f"{path}: {problem}. Mend it or build the scene again.") from error
    for name in manifest.files():
        _check_file(folder, folder / name)
    return manifest


def _check_file(folder: Path, path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy the whole scene folder, or build it again.")
    if not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{path} is a link that leaves the scene's folder. Put the file itself there.")
    try:
        if path.suffix == ".urdf":
            ElementTree.parse(path)
        elif path.suffix == ".obj":
            _check_obj_ending(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}. Copy or build the scene again.") from error


def _check_obj_ending(path: Path) -> None:
    """PyBullet would take a mesh that was cut short for a smaller one, and say nothing."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - OBJ_TAIL_BYTES))
        ending = file.read()
    if b"\nf " not in ending or not ending.endswith(b"\n"):
        raise ValueError("it does not end in whole faces")


def list_scene_files(folder: Path, manifest: Manifest) -> list[str]:
    """All that it takes to open a scene: the manifest, what it names, and what only a URDF names."""
    homes = [Path(entry.urdf).parent for entry in manifest.objects if entry.kind == "articulated"]
    if manifest.robot is not None and manifest.robot.description is not None:
        homes.append(Path(manifest.robot.description).parent)
    found = (
        path.relative_to(folder).as_posix()
        for home in homes
        for pattern in ("*.urdf", "links/*.obj")
        for path in sorted((folder / home).glob(pattern))
    )
    return list(dict.fromkeys([MANIFEST_NAME, *manifest.files(), *found]))


def read_triangles(path: Path) -> Triangles:
    """One of a scene's OBJ files, as a single mesh."""
    try:
        rows = [line.split() for line in path.read_text().splitlines()]
        vertices = np.asarray_chkfinite([row[1:4] for row in rows if row[:1] == ["v"]], float)
        faces = (
            np.array([[int(f.partition("/")[0]) for f in row[1:]] for row in rows if row[:1] == ["f"]]) - 1
        )
        if vertices[faces].shape[1:] != (3, 3):
            raise ValueError("The faces are not triangles.")
    except (ValueError, IndexError) as error:
        raise InputError(f"{path} is damaged. Copy or build the scene again.") from error
    return Triangles(vertices, faces)


def read_convex_pieces(path: Path) -> list[np.ndarray]:
    """The (N, 3) corners of each convex piece in an object's collision file."""
    pieces: list[list[list[str]]] = []
    try:
        for line in path.read_text().splitlines():
            if line.startswith("o "):
                pieces.append([])
            elif line.startswith("v "):
                pieces[-1].append(line.split()[1:4])
        corners = [np.asarray_chkfinite(piece, float).reshape(len(piece), 3) for piece in pieces]
    except (ValueError, IndexError) as error:
        raise InputError(f"{path} is damaged. Copy or build the scene again.") from error
    if not corners or min(len(piece) for piece in corners) < 4:
        raise InputError(f"{path} holds no solid convex pieces. Copy or build the scene again.")
    return corners
