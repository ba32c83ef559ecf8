"""The data model of `policy.json`. `docs/training.md` describes each field."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from reconstruct.scene.manifest import Record
from simbridge.robots.control_modes import ControlMode

FORMAT_VERSION = 1
SPEC_FILE, WEIGHTS_FILE = "policy.json", "weights.safetensors"

# The network works in the base's axes, the tool's, or horizontal ones with x from the target to the goal.
Axes = Literal["base", "tool", "goal"]


class TrainedPolicySpec(Record):
    format_version: int = FORMAT_VERSION
    inputs: dict[str, list[PositiveInt]]  # The shape of each observation as the network takes it.
    # The size at which its simulated images were rendered: the longer side, or the width and the height.
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    action_space: str
    control_rate: float
    action_names: list[str] = Field(min_length=2)
    action_low: list[float]
    action_high: list[float]
    chunk: PositiveInt = 1  # The number of actions that the network predicts.
    played: PositiveInt = 1  # The number of those that the policy returns.
    axes: Axes = "base"
    widths: list[PositiveInt]  # The widths of the MLP's hidden layers.
    bounding: Literal["none", "clip", "tanh"] = "none"  # This is applied to the output before scaling.
    training: dict[str, Any] = Field(default_factory=dict)  # Provenance, which inference does not need.

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        ControlMode(self.action_space, self.control_rate)
        if not len(self.action_names) == len(self.action_low) == len(self.action_high):
            raise ValueError("the action's names and bounds differ in number")
        if self.played > self.chunk:
            raise ValueError("played is more than chunk")
        if not {"joint_positions", "gripper", "tool_pose"} <= set(self.inputs):
            raise ValueError("inputs lacks the robot's own state")
        return self
