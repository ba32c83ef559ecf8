"""What a user says about a robot: a built-in name, a URDF, or a TOML file that names one."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.runtime.config_files import ConfigModel, read_toml, resolve_config_path
from reconstruct.scene.urdf import Urdf, read_urdf
from simbridge.robots.model import BUILT_IN_ROBOTS

Triple = Annotated[list[float], Field(min_length=3, max_length=3)]


class GripperConfig(ConfigModel):
    joint: str
    open: float
    closed: float
    force: PositiveFloat | None = None
    speed: PositiveFloat = 0.1


class RobotConfig(ConfigModel):
    urdf: str
    name: str | None = None
    tool_link: str | None = None
    tool_rpy: Triple = Field(default=[0.0, 0.0, 0.0])  # Turns the link so that z points out of the hand.
    rest: list[float] | None = None
    payload: PositiveFloat | None = None
    gripper: GripperConfig | None = None


@dataclass(frozen=True)
class RobotDescription:
    name: str
    tree: Urdf
    config: RobotConfig | None  # None for a robot that is built in.


def read_robot_description(given: str) -> RobotDescription:
    if given in BUILT_IN_ROBOTS:
        return RobotDescription(given, BUILT_IN_ROBOTS[given].tree, None)
    path = Path(given).expanduser()
    if not path.suffix and not path.exists():
        raise InputError(
            f"{unknown_name_error('robot', given, BUILT_IN_ROBOTS)} Or give a URDF, or a TOML file that describes one."
        )
    form = read_toml(path, RobotConfig) if path.suffix.lower() == ".toml" else RobotConfig(urdf=path.name)
    tree = read_urdf(resolve_config_path(path, form.urdf))
    if not tree.free_joints:
        raise InputError(f"{tree.path} has no joint that moves. Give the URDF of an arm.")
    if form.gripper is not None and form.gripper.joint not in tree.free_joints:
        raise InputError(
            f"{path}: {unknown_name_error('gripper joint', form.gripper.joint, tree.free_joints)}"
        )
    return RobotDescription(form.name or path.stem, tree, form)


def list_robot_files(given: str) -> list[Path]:
    """All that its description names. There are none for one that is built in."""
    if (robot := read_robot_description(given)).config is None:
        return []
    from reconstruct.assets.mesh_files import find_mesh_file  # It loads trimesh.

    names = sorted({mesh.get("filename", "") for mesh in robot.tree.document.iter("mesh")})
    paths = [Path(given).expanduser(), robot.tree.path]
    for name in names:
        with suppress(InputError):  # Installing the robot refuses it, if it needs that mesh.
            paths.append(find_mesh_file(name, robot.tree.path))
    return paths
