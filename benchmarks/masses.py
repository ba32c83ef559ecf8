"""Fit the mass prior to published masses of household objects, and measure it on held-out objects.

`household_masses.csv` gives each object's bounding box, its mass and its source:

- `ycb`: the YCB object set (Calli et al. 2015). Masses are from `scripts/ycb_mass.json` in
  elpis-lab/YCB_Dataset, and boxes from `info_pick_v0.json` in haosulab/ManiSkill. The chips can's mass is the
  one that comes with the grasp trials.
- `arc`: the items of the Amazon Robotics Challenge 2017, from `jsk_arc2017_common/data/objects` in
  start-jsk/jsk_apc.
- `corsmal`: empty cups, glasses and food cartons, from `annotations/ccm_train_annotation.csv` in
  CORSMAL/CORSMALChallengeEvalToolkit.
- `listings`: sellers' figures for furniture and a bin, by ASIN, from
  `examples/data/amazon_furniture_dataset.csv` in openai/openai-cookbook.

The sources give no shapes, so `form` is model-labelled from each name, and stands for an idealized solid with
walls as thick as a scan makes them. Rows of the form `mesh` use the scanned mesh in `trials/grasps/meshes`.
Those rows, and every third other row of each source, were held out before anything was fitted.
"""

import csv
import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh
from scipy.optimize import least_squares

from benchmarks.timing import Rows
from reconstruct.bodies.booleans import unite_meshes
from reconstruct.bodies.mass_prior import (
    HOUSEHOLD_PRIOR,
    MassPrior,
    ShapeFeatures,
    estimate_mass,
    measure_shape,
)

TABLE = Path(__file__).with_name("household_masses.csv")
SCANNED_WALL_M = 0.006
ROBUST_SCALE = np.log(2) / 2  # Errors of log mass beyond this count linearly, not squared.
RANGE_QUANTILES = (0.1, 0.9)
BASELINE_DENSITY_KG_M3 = 500.0


class Specimen(NamedTuple):
    name: str
    form: str
    mesh: trimesh.Trimesh
    mass: float


def masses(data: Path, out: Path) -> Rows:
    """Report how often the shipped prior is within a factor of two, beside a uniform density."""
    fitted, held_out = read_specimens("fit", data), read_specimens("held_out", data)
    groups = {
        "fitted to": fitted,
        "held out, all": held_out,
        "held out, idealized shapes": [each for each in held_out if each.form != "mesh"],
        "held out, scanned meshes": [each for each in held_out if each.form == "mesh"],
    }
    scores = {name: score_prior(group) for name, group in groups.items() if group}
    refitted = fit_prior(fitted)
    record = {
        "scores": scores,
        "refitted": {"weights": refitted.weights._asdict(), "range_factors": refitted.range_factors},
        "shipped": {
            "weights": HOUSEHOLD_PRIOR.weights._asdict(),
            "range_factors": HOUSEHOLD_PRIOR.range_factors,
        },
        "held_out_kg": {
            each.name: {"true": each.mass, "estimated": estimate_mass(each.mesh).mass} for each in held_out
        },
    }
    out.mkdir(parents=True, exist_ok=True)
    (out / "masses.json").write_text(json.dumps(record, indent=1) + "\n")
    yield ["Objects", "Count", "Within 2x", "Median factor", "In the range", "Within 2x at 500 kg/m3"]
    for name, score in scores.items():
        yield [
            name,
            f"{score['count']:.0f}",
            f"{score['within_two']:.0%}",
            f"{score['median_factor']:.2f}",
            f"{score['in_range']:.0%}",
            f"{score['baseline_within_two']:.0%}",
        ]


def score_prior(specimens: Sequence[Specimen]) -> dict[str, float]:
    true = np.array([each.mass for each in specimens])
    estimates = [estimate_mass(each.mesh) for each in specimens]
    factors = np.exp(np.abs(np.log([each.mass for each in estimates] / true)))
    low, high = np.array([each.range for each in estimates]).T
    uniform = BASELINE_DENSITY_KG_M3 * np.abs([each.mesh.volume for each in specimens])
    return {
        "count": len(specimens),
        "within_two": float(np.mean(factors <= 2)),
        "median_factor": float(np.median(factors)),
        "in_range": float(np.mean((low <= true) & (true <= high))),
        "baseline_within_two": float(np.mean(np.abs(np.log2(uniform / true)) <= 1)),
    }


def fit_prior(specimens: Sequence[Specimen]) -> MassPrior:
    """Fit the weights by robust regression, and the range to the leave-one-out errors."""
    features = np.array([measure_shape(each.mesh) for each in specimens])
    log_masses = np.log([each.mass for each in specimens])
    errors = [
        log_masses[row] - features[row] @ _regress(np.delete(features, row, 0), np.delete(log_masses, row))
        for row in range(len(specimens))
    ]
    low, high = np.exp(np.quantile(errors, RANGE_QUANTILES)).round(2).tolist()
    return MassPrior(ShapeFeatures(*_regress(features, log_masses).round(3).tolist()), (low, high))


def read_specimens(split: str, data: Path | None = None) -> list[Specimen]:
    """Read the rows of one split. Those that need a scanned mesh are left out where `data` lacks it."""
    with TABLE.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    specimens = []
    for row in rows:
        if row["form"] != "mesh":
            mesh = make_solid(row["form"], np.array([float(row[f"{axis}_mm"]) for axis in "xyz"]) / 1000)
        elif data is not None and (path := data / "trials/grasps/meshes" / f"{row['name']}.ply").is_file():
            mesh = trimesh.load_mesh(path)
        else:
            continue
        specimens.append(Specimen(row["name"], row["form"], mesh, float(row["mass_g"]) / 1000))
    return specimens


def make_solid(form: str, size: np.ndarray, wall: float = SCANNED_WALL_M) -> trimesh.Trimesh:
    """Make the idealized solid of a form, with the bounding box `size`. Containers open upward."""
    x, y, z = size
    inset, floor = 2 * wall / min(x, y), wall / z
    profiles: dict[str, list[tuple[float, float]]] = {  # Radius and height, as shares of the box.
        "cylinder": [(0, 0), (1, 0), (1, 1), (0, 1)],
        "bottle": [(0, 0), (1, 0), (1, 0.65), (0.35, 0.85), (0.35, 1), (0, 1)],
        "cup": [(0, 0), (0.8, 0), (1, 1), (1 - inset, 1), (0.8 - inset, floor), (0, floor)],
        "bowl": [(0, 0), (0.55, 0), (1, 1), (1 - inset, 1), (0.55 - inset / 2, floor), (0, floor)],
        "ring": [(0.75, 0), (1, 0), (1, 1), (0.75, 1), (0.75, 0)],
    }
    if form in profiles:
        return trimesh.creation.revolve(profiles[form], sections=32).apply_scale((x / 2, y / 2, z))
    if form == "ellipsoid":
        return trimesh.creation.icosphere(2).apply_scale(size / 2)
    if form == "box":
        return _make_box((0, 0, 0), size)
    if form == "open_box":
        return _make_box((0, 0, 0), size).difference(
            _make_box((wall, wall, wall), (x - wall, y - wall, 2 * z))
        )
    if form == "tool":  # A head across the end of a thinner handle.
        return unite_meshes(
            [_make_box((0, 0, 0), (x / 5, y, z)), _make_box((0, 0.35 * y, 0.2 * z), (x, 0.65 * y, 0.8 * z))]
        )
    if form == "frame":  # A top on four legs.
        leg = 0.1 * min(x, y)
        legs = [_make_box((i, j, 0), (i + leg, j + leg, z)) for i, j in product((0, x - leg), (0, y - leg))]
        return unite_meshes([_make_box((0, 0, z - leg), size), *legs])
    raise ValueError(f"{TABLE.name} has the unknown form {form!r}.")


def _make_box(low: Sequence[float], high: Sequence[float] | np.ndarray) -> trimesh.Trimesh:
    return trimesh.creation.box(bounds=np.array([low, high], float))


def _regress(features: np.ndarray, log_masses: np.ndarray) -> np.ndarray:
    start = np.linalg.lstsq(features, log_masses)[0]
    fit = least_squares(
        lambda weights: features @ weights - log_masses, start, loss="soft_l1", f_scale=ROBUST_SCALE
    )
    return np.asarray(fit.x)
