"""Objects, rest and the bare table, against generated truth."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.plain_bullet import pybullet
from benchmarks.product import simbridge
from benchmarks.tabletops import crowded_tabletop, surface_error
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
BEARINGS, ELEVATIONS = np.radians([20, 140, 260]), np.radians([38, 55, 65])  # None is a view of the scan.
SHADOWED = 0.03  # The least darkening that counts, from 0 to 1.
BALL_RADIUS_M = 0.012
CHUNKS, CHUNK_STEPS = 25, 200


def built(out: Path, seed: int) -> tuple[Tabletop, Path]:
    """A crowded tabletop and its scene, at draft quality. Both are kept for later runs."""
    tabletop, scan, scene = crowded_tabletop(seed), out / "generated" / f"crowd-{seed}", out / f"crowd-{seed}"
    if not scene.exists():
        write_scan(tabletop, scan, FRAMES, *SIZE)
        simbridge("build", scan, "-o", scene, "--quality", "draft")
    return tabletop, scene


def viewpoints(distance: float = 0.6) -> list[np.ndarray]:
    """`table_from_camera`."""
    ways = (
        rotation_about_z(a) @ (np.cos(e), 0, np.sin(e)) for a, e in zip(BEARINGS, ELEVATIONS, strict=True)
    )
    return [look_at(distance * way, (0, 0, 0.02)) for way in ways]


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
        tabletop, scene = built(out, seed)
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
                errors.append(surface_error(ours.apply_transform(match.found.scene_from_object), true))
                cups += [_catches_a_ball(scene, true.bounds)] if match.true.name == "cup" else []
        yield [
            str(seed),
            f"{len(errors)} of {len(tabletop.objects)}",
            str(len(comparison.extras)),
            f"{1000 * max(errors):.2f} mm",
            f"{1000 * max(measure_drifts(scene, manifest, 10)):.2f} mm",
            f"{sum(cups)} of {len(cups)}",
            *_bare_table(tabletop, scene, scene_from_table),
        ]


def physics(data: Path, out: Path) -> Rows:
    """Steps a second with a Panda and five objects: the median of short runs, once they have rested."""
    yield ["Seed", "In an environment", "Through add_to"]
    for seed in SEEDS[:3]:
        scene = load_scene(built(out, seed)[1], "cpu")
        manifest: Manifest = scene.manifest.model_copy(update={"objects": scene.manifest.objects[:5]})
        with closing(World(scene.folder, manifest)) as world, closing(_client()) as plain:
            world.advance(world.robot.make_targets(world.robot.joint_positions(), 0.0))
            replace(scene, manifest=manifest).add_to(plain.id)
            plain.load_urdf(PANDA.urdf, world.robot.scene_from_base, fixed=True, use_inertia=False)
            yield [str(seed), *(f"{_rate(client):,.0f}" for client in (world.client, plain))]


def _client() -> Client:
    client = Client.connect()
    client.set_gravity(9.81)
    return client


def _rate(client: Client) -> float:
    seconds, step = [], client.step
    for _ in range(CHUNKS + 4):
        started = time.perf_counter()
        for _ in range(CHUNK_STEPS):
            step()
        seconds.append(time.perf_counter() - started)
    return CHUNK_STEPS / float(np.median(seconds[4:]))


def _catches_a_ball(scene: Path, bounds: np.ndarray) -> bool:
    """Dropped from 5 cm over the true cup, it must end within 1 cm of that one's floor."""
    with closing(_client()) as client:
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


def _bare_table(tabletop: Tabletop, folder: Path, scene_from_table: np.ndarray) -> list[str]:
    """Where an object hid or darkened the table: the worst view's PSNR and 99th percentile of depth."""
    scene, studios = (
        load_scene(folder, "cpu"),
        [make_ray_caster(each) for each in (tabletop, replace(tabletop, objects=[]))],
    )
    away, ratios, gaps = (
        {entry.name: make_pose(None, (0, 0, -100)) for entry in scene.manifest.objects},
        [],
        [],
    )
    for pose in viewpoints():
        ways = make_pixel_rays(INTRINSICS, SIZE[::-1])
        (full, full_depth, _), (bare, depth, _) = (
            each.cast(pose[:3, 3], ways @ pose[:3, :3].T) for each in studios
        )
        covered = (depth - full_depth > 1e-3) | ((bare - full).mean(axis=2) > SHADOWED)
        covered &= np.abs(transform_points(pose, ways * depth[..., None])[..., 2]) < 1e-3
        view = scene.render(INTRINSICS, scene_from_table @ pose, *SIZE, away)
        ratios.append(-10 * np.log10(np.square(view.rgb / 255 - bare)[covered].mean()))
        gaps.append(np.percentile(np.abs(view.depth - depth)[covered], 99))
    return [f"{min(ratios):.1f} dB", f"{1000 * max(gaps):.1f} mm"]
