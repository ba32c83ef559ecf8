"""The data model of `scene.json`. `docs/scene-format.md` describes each field."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from reconstruct.transforms import is_rigid

FORMAT_VERSION = 1

Value = TypeVar("Value")


def _as_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _rigid(rows: list[list[float]]) -> list[list[float]]:
    if [len(row) for row in rows] != [4] * 4 or not is_rigid(np.array(rows)):
        raise ValueError("must be a 4x4 rigid transform")
    return rows


def _inside_folder(path: str) -> str:
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts or set(path) & set("\\:"):
        raise ValueError(f"{path!r} must be a relative path inside the scene folder")
    return path


Vector = Annotated[list[float], BeforeValidator(_as_list), Field(min_length=3, max_length=3)]
Matrix = Annotated[list[Vector], BeforeValidator(_as_list), Field(min_length=3, max_length=3)]
Transform = Annotated[list[list[float]], BeforeValidator(_as_list), AfterValidator(_rigid)]
RelativePath = Annotated[str, AfterValidator(_inside_folder)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Physical(Record, Generic[Value]):
    """A physical value, and how far to trust it."""

    value: Value
    source: Literal["measured", "identified", "assumed"] = "assumed"


class SceneObject(Record):
    """A movable thing. Its frame has z up and its origin in the middle of its underside, as scanned."""

    name: str
    kind: Literal["rigid"] = "rigid"
    scene_from_object: Transform
    size: Vector  # The extent of the mesh along the object's axes; x is the longer horizontal side.
    splats: RelativePath
    mesh: RelativePath
    collision: RelativePath  # An OBJ file with one `o` group for each convex piece.
    urdf: RelativePath
    mass: Physical[float]
    center_of_mass: Physical[Vector]
    inertia: Physical[Matrix]  # About the centre of mass, in the object's axes.
    friction: Physical[float]
    restitution: Physical[float]


class Support(Record):
    """A static box that things rest on. Its frame is the middle of its top face."""

    name: str
    scene_from_support: Transform
    size: Vector
    friction: Physical[float]
    restitution: Physical[float]


class Background(Record):
    splats: RelativePath
    color: Vector  # In [0, 1]; shown where no splat covers a pixel.
    collision: RelativePath | None  # A triangle mesh of all that is neither a support nor an object.


class Workspace(Record):
    """The box in the scene frame that the scan looked at."""

    low: Vector
    high: Vector


class Camera(Record):
    name: str
    mount: Literal["scene", "tool"]
    mount_from_camera: Transform
    intrinsics: Matrix
    width: int = Field(gt=0)
    height: int = Field(gt=0)


class Robot(Record):
    model: str
    scene_from_base: Transform


class Quality(Record):
    """Figures on colour frames that training had not seen. They are None where the scan has too few."""

    held_out_frames: int = 0
    psnr_db: float | None = None
    aligned_psnr_db: float | None = None  # With each frame's pose and exposure fitted to the splats.
    median_depth_error_m: float | None = None
    splat_count: int = 0
    warnings: list[str] = []


class Provenance(Record):
    scan_name: str
    scan_format: str
    frames: int
    simbridge_version: str
    quality: str
    device: str
    hold_out: bool
    voxel_size_m: float
    rasterizer: str = "simbridge"
    poses: str = "given"  # Or "tracked".
    splats: str | None = None  # The name of their file, if they were trained elsewhere.


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    scene_from_scan: Transform
    background: Background
    supports: list[Support] = Field(min_length=1)  # The first is the main one, with its top at z = 0.
    objects: list[SceneObject]
    workspace: Workspace
    scan_cameras: list[Camera] = []  # Some of the scan's own views. The splats look best near them.
    cameras: list[Camera] = []  # What a policy sees through.
    robot: Robot | None = None
    quality: Quality = Quality()
    built_from: Provenance

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        names = [entry.name for entry in self.objects]
        if len(set(names)) < len(names):
            raise ValueError(f"objects need different names, not {', '.join(names)}")
        return self
