"""Time how soon training reaches the held-out PSNR at which gsplat's default training plateaus."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import gsplat
import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.special import logit

from benchmarks.data_folder import list_real_scans
from benchmarks.gsplat_model import PARAMETER_NAMES, GsplatModel
from benchmarks.splat_scenes import SeededScan, compute_psnr, seed_scan
from benchmarks.timing import Rows, read_clock
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.loss import compute_color_loss
from cuda_kernels.rasterize import render
from reconstruct.splats.photos import compute_mean_color, make_photos

PLATEAU_DB = 0.1  # A run has plateaued once it is this close to its best.
PATIENCE_STEPS = 2000  # gsplat is stopped after this many steps on its plateau.
GSPLAT_CHECKPOINT_STEPS = 100
SIMBRIDGE_CHECKPOINTS = 40

# The defaults of the example trainer of gsplat 1.5.3, in the order of PARAMETER_NAMES.
LEARNING_RATES = (1.6e-4, 5e-3, 1e-3, 5e-2, 2.5e-3, 2.5e-3 / 20)
STEPS, STEPS_PER_DEGREE, INITIAL_OPACITY = 30_000, 1000, 0.1


@dataclass(frozen=True)
class Checkpoint:
    seconds: float  # Training time, without scoring.
    psnr: float


def gpu_convergence(data: Path, out: Path) -> Rows:
    yield ["Scan", "To the seeds", "The peer's level", "Peer", "Ours", "Ratio", "Our whole run"]
    for path in list_real_scans(data):
        scan = seed_scan(path, torch.device("cuda"))
        measure_psnr = _make_psnr_metric(scan)
        for run in (
            _train_with_gsplat,
            _train_with_simbridge,
        ):  # Each side loads its kernels before the clock starts.
            next(run(scan))
        theirs: list[Checkpoint] = []
        for check in _score_checkpoints(_train_with_gsplat(scan), measure_psnr):
            theirs.append(check)
            if len(theirs) - theirs.index(_find_plateau(theirs)) > PATIENCE_STEPS // GSPLAT_CHECKPOINT_STEPS:
                break
        level, ours = (
            _find_plateau(theirs),
            list(_score_checkpoints(_train_with_simbridge(scan), measure_psnr)),
        )
        reached = next((check.seconds for check in ours if check.psnr >= level.psnr), None)
        race = (
            ["never", "none"] if reached is None else [f"{reached:.2f} s", f"{level.seconds / reached:.1f}x"]
        )
        peer = [
            f"{level.psnr:.2f} dB at step {GSPLAT_CHECKPOINT_STEPS * (theirs.index(level) + 1)}",
            f"{level.seconds:.2f} s",
        ]
        whole = f"{ours[-1].psnr:.2f} dB in {ours[-1].seconds:.2f} s"
        yield [path.name, f"{scan.seconds:.1f} s", *peer, *race, whole]
        out.mkdir(parents=True, exist_ok=True)
        lines = (
            f"{side},{c.seconds:.3f},{c.psnr:.3f}\n"
            for side, run in (("gsplat", theirs), ("ours", ours))
            for c in run
        )
        (out / f"convergence-{path.name}.csv").write_text("side,seconds,psnr_db\n" + "".join(lines))


def _find_plateau(checks: list[Checkpoint]) -> Checkpoint:
    best = max(check.psnr for check in checks)
    return next(check for check in checks if check.psnr >= best - PLATEAU_DB)


def _make_psnr_metric(scan: SeededScan) -> Callable[[Gaussians], float]:
    """Return a function that gives held-out PSNR, over the better of a black and a mean-color background."""
    photos = make_photos(scan.frames.references, scan.seeds.device)
    backgrounds = ([0.0, 0.0, 0.0], compute_mean_color(scan.frames.training))

    def over(splats: Gaussians, background: list[float]) -> float:
        drawn = (render(splats, photo.camera, background=background).color for photo in photos)
        return float(np.mean([compute_psnr(image, p.color) for image, p in zip(drawn, photos, strict=True)]))

    return lambda splats: max(over(splats, background) for background in backgrounds)


def _score_checkpoints(
    run: Iterator[Gaussians], measure_psnr: Callable[[Gaussians], float]
) -> Iterator[Checkpoint]:
    seconds, started = 0.0, read_clock()
    for splats in run:
        seconds += read_clock() - started
        yield Checkpoint(seconds, measure_psnr(splats))
        started = read_clock()


def _train_with_simbridge(scan: SeededScan) -> Iterator[Gaussians]:
    trainer = scan.trainer()
    for check in range(1, SIMBRIDGE_CHECKPOINTS + 1):
        trainer.train(scan.frames.training, check / SIMBRIDGE_CHECKPOINTS)
        yield trainer.splats


def _train_with_gsplat(scan: SeededScan) -> Iterator[Gaussians]:
    """Train with gsplat's defaults, sped up with fused Adam and simbridge's fused loss."""
    model = GsplatModel(
        _initialize_like_gsplat(scan.seeds), make_photos(scan.frames.training, scan.seeds.device)
    )
    eyes = np.array([photo.world_from_camera[:3, 3] for photo in model.photos])
    scene_scale = 1.1 * float(np.linalg.norm(eyes - eyes.mean(axis=0), axis=1).max())
    optimizers = {
        name: torch.optim.Adam([model.parameters[name]], lr=rate, eps=1e-15, fused=True)
        for name, rate in zip(PARAMETER_NAMES, LEARNING_RATES, strict=True)
    }
    strategy, random = gsplat.DefaultStrategy(), np.random.default_rng(0)
    state = strategy.initialize_state(scene_scale)
    order = (int(number) for _ in count() for number in random.permutation(len(model.photos)))
    for step, number in zip(range(STEPS), order, strict=False):
        optimizers["means"].param_groups[0]["lr"] = LEARNING_RATES[0] * scene_scale * 0.01 ** (step / STEPS)
        image, _, seen = model.draw(number, min(step // STEPS_PER_DEGREE, 3), packed=False)
        strategy.step_pre_backward(model.parameters, optimizers, state, step, seen)
        planes = image.permute(0, 3, 1, 2)
        planes.backward(compute_color_loss(planes.detach(), model.photos[number].color)[1])
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        strategy.step_post_backward(model.parameters, optimizers, state, step, seen)
        if (step + 1) % GSPLAT_CHECKPOINT_STEPS == 0:
            yield model.gaussians()


def _initialize_like_gsplat(seeds: Gaussians) -> Gaussians:
    """Turn the seeds into faint spheres, each as wide as the RMS distance to its three nearest neighbors."""
    points = seeds.means.cpu().numpy()
    gaps = KDTree(points).query(points, k=[2, 3, 4], workers=-1)[0]
    log_scales = seeds.means.new_tensor(0.5 * np.log(np.mean(gaps**2, axis=1, keepdims=True) + 1e-12))
    wxyz = seeds.means.new_tensor(np.random.default_rng(0).random((len(seeds), 4)))
    logits = torch.full_like(seeds.opacity_logits, float(logit(INITIAL_OPACITY)))
    return Gaussians(
        seeds.means, log_scales.repeat(1, 3), wxyz, logits, seeds.sh_dc, seeds.sh_rest
    ).with_degree(3)
