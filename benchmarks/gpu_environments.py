"""One picture for each of 64 environments on a GPU, beside gsplat."""

from functools import partial
from pathlib import Path

import gsplat
import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from benchmarks.crowds import SIDE, Crowd, crowd_in
from benchmarks.scenes import decibels_apart, on_the_gpu
from benchmarks.timing import RACE_COLUMNS, Rows, agreement, fastest, in_turns, race_cells
from cuda_kernels.gaussians import concatenate
from cuda_kernels.gsplat_rasterizer import to_gsplat_cameras

ENVIRONMENTS = 64


class GsplatCrowd:
    """gsplat has no bodies, so each environment keeps a copy of the scene, and a step rewrites what moves.

    It draws colour alone, and is handed its cameras on the GPU. We also draw depth and ids, and upload ours.
    """

    def __init__(self, crowd: Crowd, **options: bool) -> None:
        whole, self._options = concatenate([crowd.still, *crowd.moving]), options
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
        self._first, self._degree = len(crowd.still), whole.degree
        self._cameras = [tensor[:, None] for tensor in to_gsplat_cameras(crowd.views(), whole.device)]
        self._own_means = torch.stack([body.means for body in crowd.moving])
        self._own_wxyz = torch.stack([body.wxyz for body in crowd.moving])
        poses = crowd.scene_from_body[:, 1:]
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
            *scene, *self._cameras, SIDE, SIDE, sh_degree=self._degree, **self._options
        )[0]
        return images[:, 0].clamp_(0, 1).mul_(255).round_().to(torch.uint8)


def gpu_environments(data: Path, out: Path) -> Rows:
    yield ["Gaussians", "Cameras", "Pixels on bodies", *RACE_COLUMNS, "The peer's fastest settings"]
    for splats in on_the_gpu(data):
        for fixed in (False, True):
            crowd = crowd_in(splats, ENVIRONMENTS, fixed)
            views = crowd.views()
            ours = partial(
                crowd.stage.render, views, crowd.stage.cache_static_layer(views[:1]) if fixed else None
            )
            peers = {
                "unpacked": partial(GsplatCrowd, crowd, packed=False),
                "unpacked, segmented": partial(GsplatCrowd, crowd, packed=False, segmented=True),
                "packed": partial(GsplatCrowd, crowd, packed=True),
            }
            settings, peer = fastest(peers)
            pictures = ours()
            apart, whole = decibels_apart(pictures.rgb / 255, peer() / 255), crowd.stage.render(views)
            agreement(torch.equal(pictures.rgb, whole.rgb), "a backdrop changes the picture")
            finding = agreement(apart > 45, f"{apart:.0f} dB")
            times = in_turns(ours, peer, calls=3)
            cells = race_cells(times[0], times[1], finding)
            share = float((pictures.ids > 0).float().mean())
            yield [str(splats), "fixed" if fixed else "moving", f"{share:.0%}", *cells, settings]
            del peer  # Its copies take 15 GB.
