"""List the scene export formats, and dispatch to their writers."""

from importlib import import_module
from pathlib import Path

from reconstruct.runtime.atomic_output import open_draft_folder
from reconstruct.runtime.extras import require_extra

# Each format has a module of the same name, with a function `write_<name>`.
SCENE_FORMATS = ("mjcf", "usd", "glb", "splats")


def export_scene(scene: Path, to: str, out: Path) -> Path:
    """Export a scene in the format `to` into the folder `out`, and return the path of the main file."""
    # These are imported late, because `--help` imports this module for the list of formats.
    from reconstruct.runtime.progress import report_if_slow
    from reconstruct.scene.reader import read_manifest

    manifest = read_manifest(scene)
    with require_extra("export", f"--to {to}"):
        write = getattr(import_module(f"simbridge.exports.{to}"), f"write_{to}")
    with open_draft_folder(out, f"{to} export") as folder, report_if_slow(f"Exporting to {to}"):
        name = write(scene, manifest, folder).name
    return out / name
