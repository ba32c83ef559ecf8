"""Time the rendering of one image for each of 64 environments on a GPU, against gsplat."""

from functools import partial
from pathlib import Path

import gsplat
import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from benchmarks.environment_batch import IMAGE_SIZE_PX, EnvironmentBatch, make_environment_batch
from benchmarks.gsplat_model import ANTIALIASING
from benchmarks.splat_scenes import compute_psnr, load_gpu_scenes
from benchmarks.timing import (
    COMPARISON_COLUMNS,
    Rows,
    choose_fastest,
    format_comparison,
    require_agreement,
    time_alternately,
)
from cuda_kernels.gaussians import concatenate
from cuda_kernels.gsplat_rasterizer import to_gsplat_cameras

ENVIRONMENTS = 64


class GsplatBatchRenderer:
    """Renders a batch with gsplat, which has no rigid bodies, by moving splats in a copy per environment.

    gsplat renders only color, and its cameras are already on the GPU. simbridge also renders depth and ids,
    and uploads its cameras.
    """

    def __init__(self, batch: EnvironmentBatch, **options: bool) -> None:
        whole, self._options = concatenate([batch.still, *batch.moving]), ANTIALIASING | options
        harmonics = torch.cat([whole.sh_dc[:, None], whole.sh_rest], dim=1)
        self._means, self._wxyz, *self._fixed = (
            tensor.expand(ENVIRONMENTS, *tensor.shape).contiguous()
            for tensor in (
                whole.means,
                whole.wxyz,
                whole.log_scales.exp(),
                whole.opacity_logits.sigmoid(),
                harmonics,
            )
        )
        self._first, self._degree = len(batch.still), whole.degree
        self._cameras = [tensor[:, None] for tensor in to_gsplat_cameras(batch.views(), whole.device)]
        self._own_means = torch.stack([body.means for body in batch.moving])
        self._own_wxyz = torch.stack([body.wxyz for body in batch.moving])
        poses = batch.scene_from_body[:, 1:]
        w, x, y, z = Rotation.from_matrix(poses[..., :3, :3].reshape(-1, 3, 3)).as_quat(scalar_first=True).T
        times_turn = np.array([[w, x, y, z], [-x, w, z, -y], [-y, -z, w, x], [-z, y, -x, w]]).transpose(
            2, 0, 1
        )
        self._poses, self._times_turn = (
            whole.means.new_tensor(a) for a in (poses, times_turn.reshape(poses.shape))
        )

    @torch.no_grad()
    def __call__(self) -> Tensor:
        means = self._own_means @ self._poses[..., :3, :3].mT + self._poses[..., None, :3, 3]
        self._means[:, self._first :] = means.flatten(1, 2)
        self._wxyz[:, self._first :] = (self._own_wxyz @ self._times_turn).flatten(1, 2)
        scene = (self._means, self._wxyz, *self._fixed)
        images = gsplat.rasterization(
            *scene, *self._cameras, IMAGE_SIZE_PX, IMAGE_SIZE_PX, sh_degree=self._degree, **self._options
        )[0]
        return images[:, 0].clamp_(0, 1).mul_(255).round_().to(torch.uint8)


def gpu_environments(data: Path, out: Path) -> Rows:
    yield ["Gaussians", "Cameras", "Pixels on bodies", *COMPARISON_COLUMNS, "The peer's fastest settings"]
    for splats in load_gpu_scenes(data):
        for fixed in (False, True):
            batch = make_environment_batch(splats, ENVIRONMENTS, fixed)
            views = batch.views()
            ours = partial(
                batch.renderer.render, views, batch.renderer.cache_static_layer(views[:1]) if fixed else None
            )
            peers = {
                "unpacked": partial(GsplatBatchRenderer, batch, packed=False),
                "unpacked, segmented": partial(GsplatBatchRenderer, batch, packed=False, segmented=True),
                "packed": partial(GsplatBatchRenderer, batch, packed=True),
            }
            settings, peer = choose_fastest(peers)
            pictures = ours()
            psnr, whole = compute_psnr(pictures.rgb / 255, peer() / 255), batch.renderer.render(views)
            require_agreement(
                torch.equal(pictures.rgb, whole.rgb), "the cached static layer changes the image"
            )
            finding = require_agreement(psnr > 45, f"{psnr:.0f} dB")
            times = time_alternately(ours, peer, calls=3)
            cells = format_comparison(times[0], times[1], finding)
            share = float((pictures.ids > 0).float().mean())
            yield [str(splats), "fixed" if fixed else "moving", f"{share:.0%}", *cells, settings]
            del peer  # Its copies take 15 GB.
