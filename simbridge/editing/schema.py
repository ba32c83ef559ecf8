"""The schema of a corrections file. docs/editing.md describes each key."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from reconstruct.runtime.config_files import ConfigModel
from simbridge.robots.config import ImageSide

BOX_SIDE_RANGE_M = (0.003, 1.5)
CAMERA_NAME_PATTERN = r"^[A-Za-z0-9_]{1,60}$"


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w .-]{0,58}\w)?", name):
        raise ValueError(
            "a name is up to 60 letters, digits and underscores, with spaces, dots or dashes between"
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]
Coordinate = Annotated[float, Field(gt=-100, lt=100)]
Point = Annotated[list[Coordinate], Field(min_length=3, max_length=3)]
Row = Annotated[list[Coordinate], Field(min_length=4, max_length=4)]
CameraName = Annotated[str, Field(pattern=CAMERA_NAME_PATTERN)]
Position = Annotated[list[Coordinate], Field(min_length=2, max_length=3)]


Level = Annotated[float, Field(ge=0, le=1)]


def _parse_color(color: object) -> object:
    if not isinstance(color, str):
        return color
    if not re.fullmatch(r"#[0-9a-fA-F]{6}", color):
        raise ValueError('a color is written as "#rrggbb", or as three numbers from 0 to 1')
    return [level / 255 for level in bytes.fromhex(color[1:])]


Color = Annotated[list[Level], Field(min_length=3, max_length=3), BeforeValidator(_parse_color)]


class ContactValues(ConfigModel):
    friction: Annotated[NonNegativeFloat, Field(le=10)] | None = None
    restitution: Annotated[NonNegativeFloat, Field(le=1)] | None = None


class PoseChange(ConfigModel):
    position: Position | None = None
    yaw_degrees: float | None = None


class ObjectValues(ContactValues, PoseChange):
    mass: Annotated[float, Field(ge=1e-4, le=1e4)] | None = None
    fixed: bool | None = None
    joints: dict[str, float] = Field(default_factory=dict)


class ObjectChange(ObjectValues):
    name: Name | None = None
    drop: bool = False
    scan: str | None = None
    scan_object: str | None = None
    scan_up: Point | None = None

    @model_validator(mode="after")
    def _has_a_scan_to_describe(self) -> Self:
        if self.scan is None and (self.scan_object is not None or self.scan_up is not None):
            raise ValueError("scan_object and scan_up go with a scan")
        if self.scan_up is not None and not any(self.scan_up):
            raise ValueError("scan_up is a direction")
        return self


class OrderedStep(ConfigModel):
    # A scene recognizes an applied step by its JSON, which must not depend on the step's place in a file.
    order: int = Field(default=0, exclude=True)


class Merge(OrderedStep):
    objects: list[str] = Field(min_length=2)
    name: Name


class Split(OrderedStep):
    object: str
    names: list[Name] = Field(min_length=2, max_length=2)
    axis: Literal["x", "y", "z"] = "z"
    at: float | None = None


class Extract(OrderedStep):
    name: Name
    picture: int | None = None
    pixel: Annotated[list[int], Field(min_length=2, max_length=2)] | None = None
    point: Point | None = None
    box: Annotated[list[Point], Field(min_length=2, max_length=2)] | None = None
    shape: Literal["box", "cylinder"] | None = None

    @model_validator(mode="after")
    def _points_at_one_place(self) -> Self:
        places = sum(place is not None for place in (self.pixel, self.point, self.box))
        if places != 1 or (self.picture is None) != (self.pixel is None):
            raise ValueError("give one of picture with pixel, point and box")
        if self.box is None and self.shape is not None:
            raise ValueError("shape goes with a box")
        low, high = BOX_SIDE_RANGE_M
        if self.box and not all(low <= abs(a - b) <= high for a, b in zip(*self.box, strict=True)):
            raise ValueError(f"give two opposite corners of a box whose sides are {low} to {high} meters")
        return self


Reshaping = Merge | Split | Extract


class Addition(ObjectValues):
    name: Name
    position: Position
    mesh: str | None = None
    urdf: str | None = None
    scan: str | None = None
    object: str | None = None
    scale: PositiveFloat | None = None
    up: Literal["y", "z"] | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(source is not None for source in (self.mesh, self.urdf, self.scan)) != 1:
            raise ValueError("give one of mesh, urdf and scan")
        if self.scale and self.scan is not None:
            raise ValueError("scale goes with a mesh or a urdf")
        if (self.mesh is None and self.up) or (self.scan is None and self.object):
            raise ValueError("up goes with a mesh, and object with a scan")
        return self


class RobotChange(PoseChange):
    description: str | None = None
    assumed: bool = False
    home: list[float] | None = None
    home_degrees: list[float] | None = None
    finger_friction: Annotated[PositiveFloat, Field(le=10)] | None = None
    reset_appearance: bool = False
    color: Color | None = None
    colors: dict[str, Color] = Field(default_factory=dict)
    gloss: Level | None = None

    @model_validator(mode="after")
    def _has_one_home(self) -> Self:
        if self.home is not None and self.home_degrees is not None:
            raise ValueError("give one of home and home_degrees")
        return self


class CameraChange(ConfigModel):
    mount: Literal["scene", "tool"] | None = None
    frame: str | None = None
    position: Point | None = None
    look_at: Point | None = None
    up: Point | None = None
    pose: Annotated[list[Row], Field(min_length=4, max_length=4)] | None = None
    fov_degrees: Annotated[float, Field(gt=5, lt=170)] | None = None
    intrinsics: Annotated[list[PositiveFloat], Field(min_length=4, max_length=4)] | None = None
    size: Annotated[list[ImageSide], Field(min_length=2, max_length=2)] | None = None
    backdrop: str | bool | None = None
    backdrop_joints: list[float] | None = None
    drop: bool = False

    @property
    def has_whole_pose(self) -> bool:
        return self.pose is not None or (self.position is not None and self.look_at is not None)

    @model_validator(mode="after")
    def _has_one_pose_and_one_lens(self) -> Self:
        if self.pose and (self.position or self.look_at):
            raise ValueError("give either pose, or position and look_at")
        if self.up and not (self.look_at and any(self.up)):
            raise ValueError("up is a direction, and goes with look_at")
        if self.frame is not None and not (self.pose or self.position or self.look_at):
            raise ValueError("frame goes with pose, position or look_at")
        if self.fov_degrees and self.intrinsics:
            raise ValueError("give one of fov_degrees and intrinsics")
        return self

    @model_validator(mode="after")
    def _backdrop_is_a_path(self) -> Self:
        if self.backdrop is True:
            raise ValueError("backdrop is the path of a photo, or false")
        if self.backdrop_joints is not None and not self.backdrop:
            raise ValueError("backdrop_joints goes with a backdrop")
        return self


class BackgroundChange(ConfigModel):
    fill: bool | None = None
    scan: str | None = None


class Corrections(ConfigModel):
    objects: dict[str, ObjectChange] = Field(default_factory=dict)
    merge: list[Merge] = Field(default_factory=list)
    split: list[Split] = Field(default_factory=list)
    extract: list[Extract] = Field(default_factory=list)
    add: list[Addition] = Field(default_factory=list)
    supports: dict[str, ContactValues] = Field(default_factory=dict)
    background: BackgroundChange | None = None
    robot: RobotChange | None = None
    cameras: dict[CameraName, CameraChange] = Field(default_factory=dict)

    @property
    def reshapings(self) -> list[Reshaping]:
        return [*self.merge, *self.split, *self.extract]
