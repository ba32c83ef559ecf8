"""Measure PyBullet's step rate and the drift of resting objects on a box, a round and an L-shaped support."""

import json
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import shapely
import trimesh

from benchmarks.timing import Rows
from reconstruct.core.transforms import make_pose
from reconstruct.physics.bodies import COLLISION_MARGIN_M, add_support
from reconstruct.physics.bullet import Client
from reconstruct.physics.settling import GRAVITY_M_S2, SETTLING_RATE_HZ
from reconstruct.scene.manifest import PhysicalValue, Support
from reconstruct.scene.supports import decompose_support

OUTLINES: dict[str, list[list[float]] | None] = {
    "box": None,
    "round": shapely.get_coordinates(shapely.Point(0, 0).buffer(0.5, quad_segs=12))[:-1].tolist(),
    "L-shaped": [[-0.5, -0.5], [0.5, -0.5], [0.5, 0], [0, 0], [0, 0.5], [-0.5, 0.5]],
}
CAN_PLACES = [(-0.2, -0.2), (0.25, -0.2), (-0.2, 0.25), (0, -0.3), (-0.3, 0)]  # One is on the seam of the L.
CAN_RADIUS_M, CAN_HEIGHT_M, CAN_MASS_KG = 0.033, 0.1, 0.3
SIMULATED_S = 10
REPEATS = 7


def supports(data: Path, out: Path) -> Rows:
    """Time five cans that never sleep. The shapes take turns, and each one's fastest run counts."""
    tables = [
        Support(
            name=name,
            scene_from_support=np.eye(4).tolist(),
            size=[1, 1, 0.05],
            outline=outline,
            friction=PhysicalValue[float](value=0.8),
            restitution=PhysicalValue[float](value=0.0),
        )
        for name, outline in OUTLINES.items()
    ]
    rates, drifts = np.array([[_rest_cans(table) for table in tables] for _ in range(REPEATS)]).max(axis=0).T
    record = {
        table.name: {"pieces": len(decompose_support(table)), "steps_per_s": rate, "drift_m": drift}
        for table, rate, drift in zip(tables, rates, drifts, strict=True)
    }
    out.mkdir(parents=True, exist_ok=True)
    (out / "supports.json").write_text(json.dumps(record, indent=1) + "\n")
    yield ["Support", "Convex pieces", "Steps a second", "Against the box", f"Drift in {SIMULATED_S} s"]
    for name, own in record.items():
        rate = own["steps_per_s"]
        yield [
            name,
            str(own["pieces"]),
            f"{rate:,.0f}",
            f"{rate / rates[0]:.2f}",
            f"{1000 * own['drift_m']:.2f} mm",
        ]


def _rest_cans(table: Support) -> tuple[float, float]:
    """Return the steps per second of processor time, and the farthest that a can moved."""
    corners = trimesh.creation.cylinder(CAN_RADIUS_M, CAN_HEIGHT_M, sections=24).vertices
    starts = [(x, y, CAN_HEIGHT_M / 2 + COLLISION_MARGIN_M) for x, y in CAN_PLACES]
    with closing(Client.connect()) as client:
        client.set_gravity(GRAVITY_M_S2)
        add_support(client, table)
        shape = client.create_convex_hull(corners)
        cans = [client.add_body(CAN_MASS_KG, shape, pose=make_pose(None, start)) for start in starts]
        for can in cans:
            client.set_dynamics(can, collision_margin=COLLISION_MARGIN_M)
        began = time.process_time()
        for _ in range(SIMULATED_S * SETTLING_RATE_HZ):
            client.step()
        rate = SIMULATED_S * SETTLING_RATE_HZ / (time.process_time() - began)
        ends = [client.get_base_pose(can).position for can in cans]
    return rate, float(np.linalg.norm(np.subtract(ends, starts), axis=1).max())
