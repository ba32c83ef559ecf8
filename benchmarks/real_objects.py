"""List the objects that default builds find in real scans, and test whether the expert can lift them."""

from pathlib import Path

from benchmarks.data_folder import list_real_scans
from benchmarks.product import (
    RefusalError,
    build_real_scene,
    count_successes,
    format_size,
    read_build_cost,
)
from benchmarks.records import update_record
from benchmarks.timing import Rows
from reconstruct.physics.settling import measure_drifts
from reconstruct.scene.manifest import SceneObject
from reconstruct.scene.reader import read_manifest

DRIFT_S = 10


def real_objects(data: Path, out: Path) -> Rows:
    """List each scene's bodies and quality metrics. Scenes from `builds` or an earlier run are reused."""
    header = [
        "Scan",
        "Objects",
        "Fixtures",
        "Drift",
        "PSNR",
        "Workspace PSNR",
        "Time",
        "Peak memory",
        "Bodies",
    ]
    yield header
    scans = {}
    for scan in list_real_scans(data):
        try:
            scene = build_real_scene(scan, out)
        except RefusalError as refusal:
            yield [scan.name, *[""] * (len(header) - 2), f"Refused: {refusal}"]
            continue
        manifest, cost = read_manifest(scene), read_build_cost(scan, out)
        drifts = measure_drifts(scene, manifest, DRIFT_S)
        scans[scan.name] = cost | {
            "objects": [
                _record_body(entry) | {"drift_m": drift}
                for entry, drift in zip(manifest.objects, drifts, strict=True)
            ],
            "fixtures": [_record_body(entry) for entry in manifest.fixtures],
            "quality": manifest.quality.model_dump(),
            "built_from": manifest.built_from.model_dump(),
        }
        update_record(out / "real_objects.json", scans=scans)
        bodies = [_describe_body(entry) for entry in manifest.objects]
        bodies += [f"{_describe_body(entry)}, fixed" for entry in manifest.fixtures]
        psnrs = (manifest.quality.psnr_db, manifest.quality.workspace_psnr_db)
        yield [
            scan.name,
            str(len(manifest.objects)),
            str(len(manifest.fixtures)),
            f"{1000 * max(drifts):.2f} mm" if drifts else "",
            *("" if psnr is None else f"{psnr:.1f} dB" for psnr in psnrs),
            *([f"{cost['seconds']:.0f} s", f"{cost['gigabytes']:.1f} GB"] if cost else ["", ""]),
            "; ".join(bodies),
        ]


def real_lifts(data: Path, out: Path) -> Rows:
    """Ask the expert to lift every object of every real scene. An object without a grasp is refused."""
    yield ["Scan", "Target", "Size", "Mass", "Lifted by the expert"]
    for scan in list_real_scans(data):
        try:
            scene = build_real_scene(scan, out)
        except RefusalError as refusal:
            yield [scan.name, "", "", "", f"Build refused: {refusal}"]
            continue
        objects = read_manifest(scene).objects
        if not objects:
            yield [scan.name, "", "", "", "The scene has no object."]
        for entry in objects:
            results = out / "real-lifts" / scan.name / entry.name
            try:
                outcome = count_successes(scene, "lift", entry.name, ["expert"], results)[0]
            except RefusalError as refusal:
                outcome = f"Refused: {refusal}"
            yield [scan.name, entry.name, format_size(entry), f"{entry.mass.value:.3g} kg", outcome]


def _record_body(entry: SceneObject) -> dict[str, object]:
    return entry.model_dump(include={"name", "size", "mass", "unseen"})


def _describe_body(entry: SceneObject) -> str:
    return f"{entry.name}: {format_size(entry)}, {entry.mass.value:.3g} kg"
