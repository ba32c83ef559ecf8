"""An episode as a small file. Its seed, conditions and actions repeat it in the same scene."""

import logging
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from reconstruct.core.errors import InputError
from reconstruct.core.format_versions import check_version
from reconstruct.scene.manifest import Record
from simbridge.envs.config import PolicyInterface
from simbridge.envs.simulation import Simulation
from simbridge.rendering.snapshots import Snapshot
from simbridge.robots.control_modes import DEFAULT_CONTROL_RATE_HZ, ControlMode

logger = logging.getLogger(__name__)


class Replay(Record):
    format_version: Literal[1] = 1
    policy: str
    task: str
    task_version: int
    target: str | None
    seed: int = Field(ge=0)
    success: bool
    actions: list[list[float]] = Field(min_length=1)
    destination: str | None = None
    action_space: str = "tool_delta"
    control_rate: float = DEFAULT_CONTROL_RATE_HZ
    conditions: dict[str, float] = Field(default_factory=dict)
    horizon: float | None = None  # In seconds.


def read_replay(path: Path) -> Replay:
    advice = "Give a file from the replays/ folder that `simbridge eval` writes."
    try:
        return Replay.model_validate_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except ValidationError as error:
        if (first := error.errors()[0])["loc"] == ("format_version",):
            check_version(path, first["input"], 1)
        raise InputError(f"{path} is not an episode. {advice}") from error


def replay_snapshots(replay: Replay, env: Simulation) -> list[Snapshot]:
    env.set_interface(PolicyInterface(control=ControlMode(replay.action_space, replay.control_rate)))
    env.reset(seed=replay.seed, options={"conditions": replay.conditions})
    moments = [env.snapshot()]
    for action in env.check_action("The episode's actions", replay.actions):
        *_, info = env.advance(action)
        moments.append(env.snapshot())
    if info["is_success"] != replay.success:
        cause = "The scene or the machine has changed since."
        if env.task.version != replay.task_version:
            cause = f"The task had version {replay.task_version}, and now has {env.task.version}."
        logger.warning("The episode does not end as it did. %s", cause)
    return moments
