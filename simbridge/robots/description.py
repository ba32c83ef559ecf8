"""What a user says about a robot: a built-in name, a URDF, or a TOML file that names one."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat

from reconstruct.core.errors import InputError, unknown_name
from reconstruct.runtime.config_files import Form, beside, read_toml
from reconstruct.scene.urdf import Tree, read_urdf
from simbridge.robots.model import ROBOTS

Triple = Annotated[list[float], Field(min_length=3, max_length=3)]


class GripperForm(Form):
    joint: str
    open: float
    closed: float
    force: PositiveFloat | None = None
    speed: PositiveFloat = 0.1


class RobotForm(Form):
    urdf: str
    name: str | None = None
    tool_link: str | None = None
    tool_rpy: Triple = Field(default=[0.0, 0.0, 0.0])  # Turns the link so that z points out of the hand.
    rest: list[float] | None = None
    payload: PositiveFloat | None = None
    gripper: GripperForm | None = None


@dataclass(frozen=True)
class Description:
    name: str
    tree: Tree
    config: RobotForm | None  # None for a robot that is built in.


def describe_robot(given: str) -> Description:
    if given in ROBOTS:
        return Description(given, ROBOTS[given].tree, None)
    path = Path(given).expanduser()
    if not path.suffix and not path.exists():
        raise InputError(
            f"{unknown_name('robot', given, ROBOTS)} Or give a URDF, or a TOML file that describes one."
        )
    form = read_toml(path, RobotForm) if path.suffix.lower() == ".toml" else RobotForm(urdf=path.name)
    tree = read_urdf(beside(path, form.urdf))
    if not tree.free_joints:
        raise InputError(f"{tree.path} has no joint that moves. Give the URDF of an arm.")
    if form.gripper is not None and form.gripper.joint not in tree.free_joints:
        raise InputError(f"{path}: {unknown_name('gripper joint', form.gripper.joint, tree.free_joints)}")
    return Description(form.name or path.stem, tree, form)


def files_of_robot(given: str) -> list[Path]:
    """All that its description names. There are none for one that is built in."""
    if (robot := describe_robot(given)).config is None:
        return []
    from reconstruct.assets.mesh_files import mesh_path  # It loads trimesh.

    names = sorted({mesh.get("filename", "") for mesh in robot.tree.document.iter("mesh")})
    paths = [Path(given).expanduser(), robot.tree.path]
    for name in names:
        with suppress(InputError):  # Installing the robot refuses it, if it needs that mesh.
            paths.append(mesh_path(name, robot.tree.path))
    return paths
