"""Read a user's description of a robot: a built-in name, a URDF, or a TOML file that names a URDF."""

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
    tool_rpy: Triple = Field(default=[0.0, 0.0, 0.0])  # Rotates the link so that z points out of the hand.
    rest: list[float] | None = None
    payload: PositiveFloat | None = None
    gripper: GripperConfig | None = None


@dataclass(frozen=True)
class RobotDescription:
    name: str
    tree: Urdf
    config: RobotConfig | None  # None for a robot that is built in.


def read_robot_description(source: str) -> RobotDescription:
    if source in BUILT_IN_ROBOTS:
        return RobotDescription(source, BUILT_IN_ROBOTS[source].tree, None)
    path = Path(source).expanduser()
    if not path.suffix and not path.exists():
        unknown = unknown_name_error("robot", source, BUILT_IN_ROBOTS)
        raise InputError(f"{unknown} Or give a URDF, or a TOML file that describes one.")
    config = read_toml(path, RobotConfig) if path.suffix.lower() == ".toml" else RobotConfig(urdf=path.name)
    tree = read_urdf(resolve_config_path(path, config.urdf))
    if not tree.free_joints:
        raise InputError(f"{tree.path} has no joint that moves. Give the URDF of an arm.")
    if config.gripper is not None and config.gripper.joint not in tree.free_joints:
        unknown = unknown_name_error("gripper joint", config.gripper.joint, tree.free_joints)
        raise InputError(f"{path}: {unknown}")
    return RobotDescription(config.name or path.stem, tree, config)


def list_robot_files(source: str) -> list[Path]:
    """Return the description, URDF and mesh files of a robot. A built-in robot has none."""
    if (robot := read_robot_description(source)).config is None:
        return []
    from reconstruct.assets.mesh_files import find_mesh_file  # It loads trimesh.

    names = sorted({mesh.get("filename", "") for mesh in robot.tree.document.iter("mesh")})
    paths = [Path(source).expanduser(), robot.tree.path]
    for name in names:
        with suppress(InputError):  # A missing mesh is reported by `install_robot`, if it is needed.
            paths.append(find_mesh_file(name, robot.tree.path))
    return paths
