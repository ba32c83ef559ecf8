"""List the scene export formats, and dispatch to their writers."""

from collections.abc import Callable
from pathlib import Path

from reconstruct.core.errors import unknown_name_error
from reconstruct.runtime.atomic_output import open_draft_folder
from reconstruct.runtime.extras import require_extra

SCENE_FORMATS = ("mjcf", "usd", "glb", "splats")


def export_scene(scene: Path, to: str, out: Path) -> Path:
    """Export a scene in the format `to` into the folder `out`, and return the path of the main file."""
    # These are imported late, because `--help` imports this module for the list of formats.
    from reconstruct.runtime.progress import report_if_slow
    from reconstruct.scene.reader import read_manifest

    manifest = read_manifest(scene)
    with require_extra("export", f"--to {to}"):
        write = _import_writer(to)
    with open_draft_folder(out, f"{to} export") as folder, report_if_slow(f"Exporting to {to}"):
        name = write(scene, manifest, folder).name
    return out / name


def _import_writer(to: str) -> Callable[..., Path]:
    """Import only the chosen format's writer, since some need an optional dependency."""
    if to == "mjcf":
        from simbridge.exports.mjcf import write_mjcf

        return write_mjcf
    if to == "usd":
        from simbridge.exports.usd import write_usd

        return write_usd
    if to == "glb":
        from simbridge.exports.glb import write_glb

        return write_glb
    if to == "splats":
        from simbridge.exports.splats import write_splats

        return write_splats
    raise unknown_name_error("format", to, SCENE_FORMATS)
