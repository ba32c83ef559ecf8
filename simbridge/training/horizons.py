"""Choose the time limit of training episodes, which is short because failed episodes run until it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from simbridge.policies.learned.spec import SPEC_FILE, TrainedPolicySpec
from simbridge.tasks.task import MAX_HORIZON_S, Task
from simbridge.training.mismatches import DataSource
from simbridge.training.plan import TrainingConfig

DEMONSTRATION_MARGIN = 1.5  # A policy gets this multiple of the duration of a typical demonstration.


def choose_horizon(plan: TrainingConfig, task: type[Task], sources: Sequence[DataSource]) -> float:
    """Return the plan's horizon, or else one in which the expert, the teacher and the data all finish."""
    if plan.horizon is not None:
        return plan.horizon
    needs = [task.training_horizon(), _find_teacher_horizon(plan.teacher, task)]
    for dataset in (source.dataset for source in sources if source.dataset.lengths):
        needs.append(math.ceil(DEMONSTRATION_MARGIN * np.median(dataset.lengths) / dataset.fps))
    return float(min(max(needs), MAX_HORIZON_S))


def _find_teacher_horizon(teacher: str | None, task: type[Task]) -> float:
    """A policy from `train` needs the horizon that it was trained with. Any other may need the task's."""
    if teacher in (None, "expert"):
        return task.training_horizon()
    spec_file = Path(str(teacher)).expanduser() / SPEC_FILE
    if spec_file.is_file():
        spec = TrainedPolicySpec.model_validate_json(spec_file.read_bytes())
        return float(spec.training.get("horizon", task.training_horizon()))
    return task.seconds
