"""Compare built objects, their stability and the inpainted table with generated ground truth."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.plain_bullet import pybullet
from benchmarks.product import run_simbridge
from benchmarks.tabletops import make_crowded_tabletop, measure_surface_error
from benchmarks.timing import Rows
from reconstruct.core.pinhole import make_centered_intrinsics, make_pixel_rays
from reconstruct.core.transforms import look_at, make_pose, rotation_about_z, transform_points
from reconstruct.physics.bullet import Client
from reconstruct.physics.settling import measure_drifts
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import read_manifest, read_triangles
from simbridge.demo.assets import WALL_THICKNESS_M
from simbridge.demo.ground_truth import compare_with_ground_truth
from simbridge.demo.tabletop import Tabletop, make_ray_caster, write_scan
from simbridge.robots.model import PANDA
from simbridge.scene import load_scene
from simbridge.sim.world import World

SEEDS = range(10)
FRAMES, SIZE = 30, (640, 480)
INTRINSICS = make_centered_intrinsics(600, *SIZE)
AZIMUTHS_RAD, ELEVATIONS_RAD = np.radians([20, 140, 260]), np.radians([38, 55, 65])
MIN_SHADOW_DARKENING = 0.03  # In color values from 0 to 1.
BALL_RADIUS_M = 0.012
CHUNKS, CHUNK_STEPS = 25, 200


def build_crowded_scene(out: Path, seed: int) -> tuple[Tabletop, Path]:
    """Return a crowded tabletop and its draft scene. The scan and the scene are kept for later runs."""
    tabletop, scan, scene = (
        make_crowded_tabletop(seed),
        out / "generated" / f"crowd-{seed}",
        out / f"crowd-{seed}",
    )
    if not scene.exists():
        write_scan(tabletop, scan, FRAMES, *SIZE)
        run_simbridge("build", scan, "-o", scene, "--quality", "draft")
    return tabletop, scene


def make_test_poses(distance: float = 0.6) -> list[np.ndarray]:
    """Return `table_from_camera` for three views that are not in the scan."""
    directions = (
        rotation_about_z(a) @ (np.cos(e), 0, np.sin(e))
        for a, e in zip(AZIMUTHS_RAD, ELEVATIONS_RAD, strict=True)
    )
    return [look_at(distance * direction, (0, 0, 0.02)) for direction in directions]


def tabletops(data: Path, out: Path) -> Rows:
    yield [
        "Seed",
        "Found",
        "False",
        "Worst surface error",
        "Drift",
        "Balls in cups",
        "Bare table",
        "Its depth",
    ]
    for seed in SEEDS:
        tabletop, scene = build_crowded_scene(out, seed)
        manifest = read_manifest(scene)
        scene_from_table, comparison = (
            manifest.scene_from_scan @ tabletop.scan_from_table,
            compare_with_ground_truth(tabletop, manifest),
        )
        errors, cups = [], []
        for match in comparison.matches:
            if match.found is not None:
                ours = trimesh.Trimesh(*read_triangles(scene / match.found.mesh))
                true = match.true.mesh.copy().apply_transform(scene_from_table)
                errors.append(
                    measure_surface_error(ours.apply_transform(match.found.scene_from_object), true)
                )
                cups += [_cup_catches_ball(scene, true.bounds)] if match.true.name == "cup" else []
        yield [
            str(seed),
            f"{len(errors)} of {len(tabletop.objects)}",
            str(len(comparison.extras)),
            f"{1000 * max(errors):.2f} mm",
            f"{1000 * max(measure_drifts(scene, manifest, 10)):.2f} mm",
            f"{sum(cups)} of {len(cups)}",
            *_score_inpainted_table(tabletop, scene, scene_from_table),
        ]


def physics(data: Path, out: Path) -> Rows:
    """Measure physics steps per second with a Panda and five resting objects, as a median of short runs."""
    yield ["Seed", "In an environment", "Through add_to"]
    for seed in SEEDS[:3]:
        scene = load_scene(build_crowded_scene(out, seed)[1], "cpu")
        manifest: Manifest = scene.manifest.model_copy(update={"objects": scene.manifest.objects[:5]})
        with closing(World(scene.folder, manifest)) as world, closing(_connect_client()) as plain:
            world.advance(world.robot.make_targets(world.robot.joint_positions(), 0.0))
            replace(scene, manifest=manifest).add_to(plain.id)
            plain.load_urdf(PANDA.urdf, world.robot.scene_from_base, fixed=True, use_inertia=False)
            yield [str(seed), *(f"{_measure_step_rate(client):,.0f}" for client in (world.client, plain))]


def _connect_client() -> Client:
    client = Client.connect()
    client.set_gravity(9.81)
    return client


def _measure_step_rate(client: Client) -> float:
    seconds, step = [], client.step
    for _ in range(CHUNKS + 4):
        started = time.perf_counter()
        for _ in range(CHUNK_STEPS):
            step()
        seconds.append(time.perf_counter() - started)
    return CHUNK_STEPS / float(np.median(seconds[4:]))


def _cup_catches_ball(scene: Path, bounds: np.ndarray) -> bool:
    """Drop a ball from 5 cm above the true cup, and return whether it ends within 1 cm of the cup's floor."""
    with closing(_connect_client()) as client:
        load_scene(scene, "cpu").add_to(client.id)
        start = (*bounds.mean(axis=0)[:2], bounds[1, 2] + 0.05)
        sphere = pybullet.createCollisionShape(pybullet.GEOM_SPHERE, BALL_RADIUS_M, physicsClientId=client.id)
        ball = client.add_body(0.02, sphere, pose=make_pose(None, start))
        for _ in range(480):
            client.step()
        place = np.array(client.get_base_pose(ball).position)
    return bool(
        np.linalg.norm(place[:2] - start[:2]) < 0.03
        and abs(place[2] - BALL_RADIUS_M - WALL_THICKNESS_M) < 0.01
    )


def _score_inpainted_table(tabletop: Tabletop, folder: Path, scene_from_table: np.ndarray) -> list[str]:
    """Return the worst view's PSNR and 99th percentile depth error, where objects hid or shaded the table."""
    scene, ray_casters = (
        load_scene(folder, "cpu"),
        [make_ray_caster(each) for each in (tabletop, replace(tabletop, objects=[]))],
    )
    away, psnrs, depth_errors = (
        {entry.name: make_pose(None, (0, 0, -100)) for entry in scene.manifest.objects},
        [],
        [],
    )
    for pose in make_test_poses():
        directions = make_pixel_rays(INTRINSICS, SIZE[::-1])
        (full, full_depth, _), (bare, depth, _) = (
            each.cast(pose[:3, 3], directions @ pose[:3, :3].T) for each in ray_casters
        )
        covered = (depth - full_depth > 1e-3) | ((bare - full).mean(axis=2) > MIN_SHADOW_DARKENING)
        covered &= np.abs(transform_points(pose, directions * depth[..., None])[..., 2]) < 1e-3
        view = scene.render(INTRINSICS, scene_from_table @ pose, *SIZE, away)
        psnrs.append(-10 * np.log10(np.square(view.rgb / 255 - bare)[covered].mean()))
        depth_errors.append(np.percentile(np.abs(view.depth - depth)[covered], 99))
    return [f"{min(psnrs):.1f} dB", f"{1000 * max(depth_errors):.1f} mm"]
