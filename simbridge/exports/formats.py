"""The table of formats that a scene can be written in."""

from importlib import import_module
from pathlib import Path

from reconstruct.runtime.atomic_output import open_draft_folder
from reconstruct.runtime.extras import require_extra

# Each has a module of its name, with a function `write_<name>`.
SCENE_FORMATS = ("mjcf", "usd", "glb", "splats")


def export_scene(scene: Path, to: str, out: Path) -> Path:
    """Returns the main file."""
    # The command line reads this table for its help, and should not load these for that.
    from reconstruct.runtime.progress import report_if_slow
    from reconstruct.scene.reader import read_manifest

    manifest = read_manifest(scene)
    with require_extra("export", f"--to {to}"):
        write = getattr(import_module(f"simbridge.exports.{to}"), f"write_{to}")
    with open_draft_folder(out, f"{to} export") as folder, report_if_slow(f"Exporting to {to}"):
        name = write(scene, manifest, folder).name
    return out / name
