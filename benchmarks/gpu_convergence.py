"""How soon training reaches the held-out PSNR at which gsplat's default training levels off."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import gsplat
import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.special import logit

from benchmarks.data_folder import real_scans
from benchmarks.gsplat_model import NAMES, GsplatModel
from benchmarks.scenes import SeededScan, decibels_apart, seeded
from benchmarks.timing import Rows, now
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.loss import compute_color_loss
from cuda_kernels.rasterize import render
from reconstruct.splats.photos import compute_mean_color, make_photos

LEVEL = 0.1  # dB. A run has levelled off once it is this close to its best.
PATIENCE = 2000  # Steps without a gain of LEVEL, after which gsplat is stopped.
CHECK_EVERY = 100  # Of gsplat's steps.
OUR_CHECKS = 40

# The defaults of the example trainer of gsplat 1.5.3, in the order of NAMES.
RATES = (1.6e-4, 5e-3, 1e-3, 5e-2, 2.5e-3, 2.5e-3 / 20)
STEPS, STEPS_PER_DEGREE, FIRST_OPACITY = 30_000, 1000, 0.1


@dataclass(frozen=True)
class Check:
    seconds: float  # Of training alone.
    psnr: float


def gpu_convergence(data: Path, out: Path) -> Rows:
    yield ["Scan", "To the seeds", "The peer's level", "Peer", "Ours", "Ratio", "Our whole run"]
    for path in real_scans(data):
        scan = seeded(path, torch.device("cuda"))
        judge = _judge(scan)
        for run in (_gsplat_run, _our_run):  # Each side loads its kernels before the clock starts.
            next(run(scan))
        theirs: list[Check] = []
        for check in _checks(_gsplat_run(scan), judge):
            theirs.append(check)
            if len(theirs) - theirs.index(_levelled(theirs)) > PATIENCE // CHECK_EVERY:
                break
        level, ours = _levelled(theirs), list(_checks(_our_run(scan), judge))
        reached = next((check.seconds for check in ours if check.psnr >= level.psnr), None)
        race = (
            ["never", "none"] if reached is None else [f"{reached:.2f} s", f"{level.seconds / reached:.1f}x"]
        )
        peer = [
            f"{level.psnr:.2f} dB at step {CHECK_EVERY * (theirs.index(level) + 1)}",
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


def _levelled(checks: list[Check]) -> Check:
    best = max(check.psnr for check in checks)
    return next(check for check in checks if check.psnr >= best - LEVEL)


def _judge(scan: SeededScan) -> Callable[[Gaussians], float]:
    """Held-out PSNR, over black or over the photos' mean colour, whichever suits the splats better."""
    photos = make_photos(scan.frames.references, scan.seeds.device)
    backgrounds = ([0.0, 0.0, 0.0], compute_mean_color(scan.frames.training))

    def over(splats: Gaussians, background: list[float]) -> float:
        drawn = (render(splats, photo.camera, background=background).color for photo in photos)
        return float(
            np.mean([decibels_apart(image, p.color) for image, p in zip(drawn, photos, strict=True)])
        )

    return lambda splats: max(over(splats, background) for background in backgrounds)


def _checks(run: Iterator[Gaussians], judge: Callable[[Gaussians], float]) -> Iterator[Check]:
    seconds, started = 0.0, now()
    for splats in run:
        seconds += now() - started
        yield Check(seconds, judge(splats))
        started = now()


def _our_run(scan: SeededScan) -> Iterator[Gaussians]:
    trainer = scan.trainer()
    for check in range(1, OUR_CHECKS + 1):
        trainer.train(scan.frames.training, check / OUR_CHECKS)
        yield trainer.splats


def _gsplat_run(scan: SeededScan) -> Iterator[Gaussians]:
    """Its defaults, sped up with fused Adam and our fused loss."""
    model = GsplatModel(_as_gsplat_starts(scan.seeds), make_photos(scan.frames.training, scan.seeds.device))
    eyes = np.array([photo.world_from_camera[:3, 3] for photo in model.photos])
    scene_scale = 1.1 * float(np.linalg.norm(eyes - eyes.mean(axis=0), axis=1).max())
    optimizers = {
        name: torch.optim.Adam([model.parameters[name]], lr=rate, eps=1e-15, fused=True)
        for name, rate in zip(NAMES, RATES, strict=True)
    }
    strategy, random = gsplat.DefaultStrategy(), np.random.default_rng(0)
    state = strategy.initialize_state(scene_scale)
    order = (int(number) for _ in count() for number in random.permutation(len(model.photos)))
    for step, number in zip(range(STEPS), order, strict=False):
        optimizers["means"].param_groups[0]["lr"] = RATES[0] * scene_scale * 0.01 ** (step / STEPS)
        image, _, seen = model.draw(number, min(step // STEPS_PER_DEGREE, 3), packed=False)
        strategy.step_pre_backward(model.parameters, optimizers, state, step, seen)
        planes = image.permute(0, 3, 1, 2)
        planes.backward(compute_color_loss(planes.detach(), model.photos[number].color)[1])
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        strategy.step_post_backward(model.parameters, optimizers, state, step, seen)
        if (step + 1) % CHECK_EVERY == 0:
            yield model.gaussians()


def _as_gsplat_starts(seeds: Gaussians) -> Gaussians:
    """Faint balls at the seeds' places and in their colours, as wide as their three neighbours are far."""
    points = seeds.means.cpu().numpy()
    gaps = KDTree(points).query(points, k=[2, 3, 4], workers=-1)[0]
    log_scales = seeds.means.new_tensor(0.5 * np.log(np.mean(gaps**2, axis=1, keepdims=True) + 1e-12))
    wxyz = seeds.means.new_tensor(np.random.default_rng(0).random((len(seeds), 4)))
    logits = torch.full_like(seeds.opacity_logits, float(logit(FIRST_OPACITY)))
    return Gaussians(
        seeds.means, log_scales.repeat(1, 3), wxyz, logits, seeds.sh_dc, seeds.sh_rest
    ).with_degree(3)
