"""Keep splats plausible from where no photo was taken: a wrist camera, or the far side of a turned object.

Left alone, training explains a few similar photos with needles, glowing haze and wild harmonics.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from cuda_kernels.gaussians import SH_DC, Gaussians
from cuda_kernels.tsdf import DepthView

MAX_ELONGATION = 4.0  # The longest axis against the middle one.
MAX_THICKNESS_RATIO = 0.2  # The shortest axis against the middle one.

# Adam moves a harmonic by about its rate in a step, so none can outgrow 1 / fading. An orbit pins harmonics
# down by itself, and strong fading cost one 1.3 dB. Photos from one side do not.
SH_DECAY_TIMES_SPREAD = 0.4
SH_DECAY_RANGE = (1.0, 15.0)


def choose_sh_decay(views: Sequence[DepthView]) -> float:
    forward = np.mean([view.world_from_camera[:3, 2] for view in views], axis=0)
    spread = max(1 - np.linalg.norm(forward), 1e-6)
    return float(np.clip(SH_DECAY_TIMES_SPREAD / spread, *SH_DECAY_RANGE))


def regularize_splats(splats: Gaussians, faded: float) -> None:
    """Change `splats` in place. `faded` is the fading times the harmonics' rates since the last call."""
    scales, order = splats.log_scales.sort(dim=1)
    thin, middle, long = scales.unbind(dim=1)
    excess = (long - middle - math.log(MAX_ELONGATION)).clamp(min=0) / 2
    limited = (torch.minimum(thin, middle + math.log(MAX_THICKNESS_RATIO)), middle + excess, long - excess)
    splats.log_scales.scatter_(1, order, torch.stack(limited, dim=1))
    splats.sh_dc.clamp_(-0.5 / SH_DC, 0.5 / SH_DC)
    splats.sh_rest.mul_(math.exp(-faded))
