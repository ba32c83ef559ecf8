"""Run the known-answer checks, which compare every kernel's output with a reference."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from cuda_kernels.known_answers.fusion import check_carving, check_fusion
from cuda_kernels.known_answers.meshes import check_meshes
from cuda_kernels.known_answers.shadows import check_contact_shading, check_shadows
from cuda_kernels.known_answers.splats import check_drawing, check_gradients, check_rendering
from cuda_kernels.known_answers.training import check_adam, check_color_loss, check_depth_loss
from cuda_kernels.known_answers.workload import REALISTIC_WORKLOAD, Workload

MAX_CHECK_ERROR = 0.02
# PyTorch and the driver use these words when other programs hold the GPU or its memory.
BUSY_GPU_PATTERN = re.compile(
    "out.of.memory|busy or unavailable|DEVICE_UNAVAILABLE|ALLOC_FAILED", re.IGNORECASE
)

CHECKS: dict[str, Callable[[torch.device, Workload], float]] = {
    "rendering": check_rendering,
    "gradients": check_gradients,
    "color loss": check_color_loss,
    "depth loss": check_depth_loss,
    "adam": check_adam,
    "drawing": check_drawing,
    "meshes": check_meshes,
    "shadows": check_shadows,
    "contact shading": check_contact_shading,
    "fusion": check_fusion,
    "carving": check_carving,
}


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool
    summary: str
    is_transient: bool = False  # The failure came from the machine's load, and says nothing of the kernels.


def run_check(name: str, device: torch.device, workload: Workload = REALISTIC_WORKLOAD) -> CheckResult:
    """Run the check `name` of `CHECKS` in this process. An exception gives a failed result."""
    try:
        error = CHECKS[name](device, workload)
    except Exception as exception:
        message = str(exception).strip().partition("\n")[0]
        is_transient = (
            isinstance(exception, MemoryError) or BUSY_GPU_PATTERN.search(str(exception)) is not None
        )
        return CheckResult(name, False, f"{type(exception).__name__}: {message}", is_transient)
    if error < MAX_CHECK_ERROR:
        return CheckResult(name, True, f"right, within {error:.1e}")
    return CheckResult(name, False, f"WRONG, with an error of {error:.1e} where {MAX_CHECK_ERROR} is allowed")
