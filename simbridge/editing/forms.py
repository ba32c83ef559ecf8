"""What a file of corrections may say. docs/editing.md describes each key."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from reconstruct.records import Form


def _usable_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w .-]{0,58}\w)?", name):
        raise ValueError(
            "a name is up to 60 letters, digits and underscores, with spaces, dots or dashes between"
        )
    return name


Name = Annotated[str, AfterValidator(_usable_name)]
Place = Annotated[list[Annotated[float, Field(gt=-100, lt=100)]], Field(min_length=2, max_length=3)]


class Surface(Form):
    friction: Annotated[NonNegativeFloat, Field(le=10)] | None = None
    restitution: Annotated[NonNegativeFloat, Field(le=1)] | None = None


class Placed(Form):
    position: Place | None = None
    yaw_degrees: float | None = None


class Values(Surface, Placed):
    mass: Annotated[float, Field(ge=1e-4, le=1e4)] | None = None
    fixed: bool | None = None
    joints: dict[str, float] = Field(default_factory=dict)


class ObjectChange(Values):
    name: Name | None = None
    drop: bool = False


class Merge(Form):
    objects: list[str] = Field(min_length=2)
    name: Name


class Split(Form):
    object: str
    names: list[Name] = Field(min_length=2, max_length=2)
    axis: Literal["x", "y", "z"] = "z"
    at: float | None = None


class Addition(Values):
    name: Name
    position: Place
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
        if (self.mesh is None and (self.scale or self.up)) or (self.scan is None and self.object):
            raise ValueError("scale and up go with a mesh, and object with a scan")
        return self


class RobotChange(Placed):
    description: str | None = None


class Corrections(Form):
    objects: dict[str, ObjectChange] = Field(default_factory=dict)
    merge: list[Merge] = Field(default_factory=list)
    split: list[Split] = Field(default_factory=list)
    add: list[Addition] = Field(default_factory=list)
    supports: dict[str, Surface] = Field(default_factory=dict)
    robot: RobotChange | None = None
