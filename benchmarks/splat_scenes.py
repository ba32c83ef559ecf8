"""The real and generated splat scenes on which the kernels are timed."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from benchmarks.data_folder import list_real_scans
from benchmarks.timing import read_clock
from cuda_kernels.gaussians import SH_REST_COUNTS, Gaussians
from cuda_kernels.morton import compute_morton_order
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.transforms import look_at
from reconstruct.fusion.tsdf import fuse_tsdf
from reconstruct.scans.formats import read_scan
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.splats.photos import Photo, make_photos
from reconstruct.splats.presets import QUALITY_PRESETS
from reconstruct.splats.training import SplatTrainer
from reconstruct.stages.initial_splats import initialize_splats
from reconstruct.tracking.preparation import FrameSet, prepare_frames

PRESET = QUALITY_PRESETS["standard"]
MILLION = 1_000_000


@dataclass(frozen=True)
class SeededScan:
    frames: FrameSet
    typical_depth: float
    seeds: Gaussians
    seconds: float  # The time taken to read, fuse and seed the scan.

    def trainer(self) -> SplatTrainer:
        photo_count = sum(view.color is not None for view in self.frames.training)
        return SplatTrainer(self.seeds, PRESET, photo_count, self.typical_depth)


@dataclass(frozen=True)
class SplatScene:
    name: str
    gaussians: Gaussians
    photos: list[Photo]
    typical_depth: float

    def __str__(self) -> str:
        return f"{self.name}, {len(self.gaussians):,} of degree {self.gaussians.degree}"


@cache
def seed_scan(path: Path, device: torch.device) -> SeededScan:
    """Read, fuse and seed a scan, as a build does before splat training."""
    started, prepared = read_clock(), prepare_frames(read_scan(path), PRESET.longest_side, hold_out=True)
    views, depth = prepared.frames.training, prepared.typical_depth
    seeds = initialize_splats(
        fuse_tsdf(views, depth, prepared.mismatch, device, prepared.streamed), views, depth, PRESET, device
    )
    return SeededScan(prepared.frames, depth, seeds, read_clock() - started)


@cache
def train_scene(path: Path, device: torch.device) -> SplatScene:
    scan = seed_scan(path, device)
    trainer = scan.trainer()
    trainer.train(scan.frames.training, 1.0)
    return SplatScene(
        path.name, trainer.splats, make_photos(scan.frames.training, device), scan.typical_depth
    )


@cache
def generate_splat_scene(count: int, device: torch.device) -> SplatScene:
    """Generate forty balls on a table before a wall, with uneven splats and 1280x720 photos."""
    random = np.random.default_rng(0)
    flat = random.uniform((-0.8, -0.6), (0.8, 0.6), (count, 2))
    on_wall, on_ball = np.digitize(random.random(count), (0.4, 0.7)) == np.array([[1], [2]])
    points, normals = np.column_stack([flat, np.zeros(count)]), np.tile((0.0, 0.0, 1.0), (count, 1))
    points[on_wall] = np.column_stack([flat[:, 0], np.full(count, 0.6), 0.75 * (flat[:, 1] + 0.6)])[on_wall]
    normals[on_wall], normals[on_ball] = (0, -1, 0), sample_directions(int(on_ball.sum()), random)
    balls = random.uniform((-0.7, -0.5, 0.03), (0.7, 0.5, 0.08), (40, 3))[random.integers(40, size=count)]
    points[on_ball] = (balls + balls[:, 2:] * normals)[on_ball]
    colors = 0.5 + 0.3 * np.sin(20 * points + 3 * normals) + random.normal(0, 0.05, (count, 3))
    even = make_disc_splats(points, normals, colors, np.sqrt(4.8 / count)).to(device)  # The area is 4.8 m2.

    generator = torch.Generator(device).manual_seed(0)
    scales, logits, rest = (
        torch.randn(count, *shape, generator=generator, device=device)
        for shape in ((3,), (), (SH_REST_COUNTS[3], 3))
    )
    uneven = replace(
        even, log_scales=even.log_scales + 0.5 * scales, opacity_logits=1 + 2 * logits, sh_rest=0.03 * rest
    )
    intrinsics, photos = np.array([[950, 0, 639.5], [0, 950, 359.5], [0, 0, 1]]), []
    for angle in np.linspace(-0.5, 0.5, 8):
        pose = look_at((1.1 * np.sin(angle), -1.1 * np.cos(angle), 0.7), (0, 0.1, 0.1))
        camera = Views.from_poses(intrinsics, pose, 1280, 720).to(device)
        truth = render(even, camera)
        photos.append(Photo(intrinsics, pose, camera, truth.color.clamp(0, 1), truth.depth))
    return SplatScene("generated", uneven[compute_morton_order(uneven.means)], photos, 1.3)


def load_gpu_scenes(data: Path) -> list[SplatScene]:
    """Return a trained scene for every scan in `data`, and a generated scene of a million Gaussians."""
    device = torch.device("cuda")
    return [
        *(train_scene(path, device) for path in list_real_scans(data)),
        generate_splat_scene(MILLION, device),
    ]


def sample_directions(count: int, random: np.random.Generator) -> np.ndarray:
    vectors = random.normal(size=(count, 3))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compute_psnr(image: torch.Tensor, other: torch.Tensor) -> float:
    """Return the PSNR between two images whose values run from 0 to 1."""
    return -10 * float((image.clamp(0, 1) - other.clamp(0, 1)).square().mean().clamp(min=1e-10).log10())
