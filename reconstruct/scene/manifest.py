"""The data model of `scene.json`. `docs/scene-format.md` describes each field."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

import numpy as np
import shapely
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    computed_field,
    model_validator,
)

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import is_rigid
from reconstruct.core.warnings import BuildWarning
from reconstruct.scene.migrations import migrate_warning

FORMAT_VERSION = 1

Value = TypeVar("Value")
Source = Literal["measured", "identified", "assumed"]


def _as_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _check_rigid(rows: list[list[float]]) -> list[list[float]]:
    if [len(row) for row in rows] != [4] * 4 or not is_rigid(np.array(rows)):
        raise ValueError("must be a 4x4 rigid transform")
    return rows


def _check_inside_folder(path: str) -> str:
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts or set(path) & set("\\:"):
        raise ValueError(f"{path!r} must be a relative path inside the scene folder")
    return path


Vector = Annotated[list[float], BeforeValidator(_as_list), Field(min_length=3, max_length=3)]
Pair = Annotated[list[float], BeforeValidator(_as_list), Field(min_length=2, max_length=2)]
Ring = Annotated[list[Pair], BeforeValidator(_as_list), Field(min_length=3)]
Matrix = Annotated[list[Vector], BeforeValidator(_as_list), Field(min_length=3, max_length=3)]
Transform = Annotated[list[list[float]], BeforeValidator(_as_list), AfterValidator(_check_rigid)]
HexColor = Annotated[str, Field(pattern=r"^#[0-9a-fA-F]{6}$")]
RelativePath = Annotated[str, AfterValidator(_check_inside_folder)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class PhysicalValue(Record, Generic[Value]):
    """A physical value with its source and uncertainty."""

    value: Value
    source: Source = "assumed"
    # Half the width of the 95% confidence interval.
    uncertainty: float | None = Field(default=None, ge=0, exclude_if=lambda half: half is None)
    # Where an assumed value probably lies, if a prior says so.
    range: Pair | None = Field(default=None, exclude_if=lambda ends: ends is None)
    # If an object's friction was fitted against its support, this is its friction against the gripper.
    grip: float | None = Field(default=None, ge=0, exclude_if=lambda friction: friction is None)

    @model_validator(mode="after")
    def _range_is_ordered(self) -> Self:
        if self.range is not None and not 0 < self.range[0] <= self.range[1]:
            raise ValueError("the range must be two positive numbers, the lower one first")
        return self


class UnseenSurface(Record):
    """The fraction of an object's surface, excluding its underside, that no frame measured."""

    share: float
    side: str | None = None  # The side of the object with the most unseen surface.


class Part(Record):
    """A link of an articulated object, other than its base."""

    link: str
    object_from_part: Transform  # The part's pose at the stored joint positions.
    splats: RelativePath
    visual: RelativePath | None = Field(default=None, exclude_if=lambda path: path is None)


class Contact(Record):
    """The shadow and reflected color that an object leaves on the surface that it stands on."""

    image: RelativePath  # RGB gains, in which 128 changes nothing.
    pixel_size_m: float = Field(gt=0)
    object_from_image: Transform  # The image's frame has its origin at the center, x right and y up.


class SceneObject(Record):
    """A movable object. Its frame has z up and its origin at the center of its underside, as scanned."""

    name: str
    kind: Literal["rigid", "articulated"] = "rigid"
    scene_from_object: Transform
    size: Vector  # The extent of the mesh along the object's axes; x is the longer horizontal side.
    splats: RelativePath
    mesh: RelativePath
    collision: RelativePath  # An OBJ file with one `o` group for each convex piece.
    urdf: RelativePath
    mass: PhysicalValue[float]
    center_of_mass: PhysicalValue[Vector]
    inertia: PhysicalValue[Matrix]  # About the center of mass, in the object's axes.
    friction: PhysicalValue[float]
    restitution: PhysicalValue[float]
    unseen: UnseenSurface | None = None  # It is None for an object that was not scanned.
    # A digest of each second scan that replaced guessed sides of it.
    second_scans: list[str] = Field(default=[], exclude_if=lambda digests: not digests)
    parts: list[Part] = []
    joints: dict[str, float] = {}  # The initial joint positions, by name.
    anchored: bool = False  # Whether the base of an articulated object is fixed in place.
    # Whether its contacts use PyBullet's friction anchor, which keeps a pile of objects from creeping.
    friction_anchor: bool = Field(default=False, exclude_if=lambda anchor: not anchor)
    # A mesh with vertex colors, which cameras draw in place of the splats. Only an added model has one.
    visual: RelativePath | None = Field(default=None, exclude_if=lambda path: path is None)
    # The angle about z by which corrections have turned the object from its heading in the scan.
    turned_rad: float = Field(default=0.0, exclude_if=lambda angle: not angle)
    contact: Contact | None = Field(default=None, exclude_if=lambda contact: contact is None)

    def files(self) -> list[str]:
        names = [self.splats, self.mesh, self.collision, self.urdf, self.visual]
        names += [self.contact.image] if self.contact else []
        names += [name for part in self.parts for name in (part.splats, part.visual)]
        return [name for name in names if name]


class Support(Record):
    """A static slab, such as a tabletop. Its origin is the center of the top face of its bounding box."""

    name: str
    scene_from_support: Transform
    size: Vector  # The extent of its bounding box.
    friction: PhysicalValue[float]
    restitution: PhysicalValue[float]
    # The (x, y) corners of its top, and of any openings in it. Without an outline it fills the box.
    outline: Ring | None = Field(default=None, exclude_if=lambda corners: corners is None)
    holes: list[Ring] = Field(default=[], exclude_if=lambda rings: not rings)

    @model_validator(mode="after")
    def _outline_is_a_polygon(self) -> Self:
        if self.outline is None and self.holes:
            raise ValueError("a support with holes needs an outline")
        if self.outline is not None and not shapely.Polygon(self.outline, self.holes).is_valid:
            raise ValueError("the outline must enclose an area and its holes, and no edges may cross")
        return self


class Background(Record):
    splats: RelativePath
    color: Vector  # In [0, 1]; shown where no splat covers a pixel.
    collision: RelativePath | None  # A triangle mesh of all that is neither a support nor an object.
    # Inferred splats that continue the scan's surfaces and close the room. They are only rendered.
    fill: RelativePath | None = Field(default=None, exclude_if=lambda path: path is None)


class Workspace(Record):
    """The axis-aligned box, in the scene frame, around the region that the scan looked at."""

    low: Vector
    high: Vector

    def center(self) -> np.ndarray:
        return np.asarray(np.add(self.low, self.high) / 2)


class Light(Record):
    """An area lamp and an ambient sky. The `*_share` fields are their RGB fractions of unshadowed light."""

    to_lamp: Vector
    lamp_radius: float = Field(gt=0)  # Radians.
    lamp_share: Vector
    sky_share: Vector
    lamp_distance: float | None = Field(default=None, gt=0, exclude_if=lambda distance: distance is None)
    source: Literal["identified", "assumed"] = "assumed"


class FittedIllumination(Record):
    """The light that shades the robot, from a photo. It has the fields of the kernels' `Illumination`."""

    to_lamp: Vector
    to_sky: Vector
    lamp: Vector
    sky: Vector
    ground: Vector
    lamp_radius: float = Field(gt=0)


class ColorMap(Record):
    """A map from rendered to real camera color, both in [0, 1]: (matrix @ rgb + offset) ** power."""

    matrix: Matrix
    offset: Vector
    power: float = Field(gt=0)


class Backdrop(Record):
    """A photo from a fixed camera's pose, which replaces the rendered background in its images."""

    photo: RelativePath  # A PNG file, which is transparent where the robot and the objects were erased.
    intrinsics: Matrix  # In the photo's pixels.
    erased: list[str] = []  # The objects that were looked for in the photo.


class Camera(Record):
    name: str
    mount: Literal["scene", "tool"]
    mount_from_camera: Transform
    intrinsics: Matrix
    width: int = Field(gt=0)
    height: int = Field(gt=0)
    calibrated: bool = False  # Whether it was placed from a real camera's frame.
    edited: bool = Field(default=False, exclude_if=lambda edited: not edited)  # Whether a correction set it.
    color_map: ColorMap | None = None
    photo: RelativePath | None = None
    backdrop: Backdrop | None = Field(default=None, exclude_if=lambda backdrop: backdrop is None)


class Motors(Record):
    """Actuator parameters from system identification. They are named like the settings under `[motors]`."""

    delay_s: PhysicalValue[float]
    joints: dict[str, dict[str, PhysicalValue[float]]]
    log_period_s: float | None = Field(default=None, gt=0)  # The time between logged commands.


class Robot(Record):
    model: str
    scene_from_base: Transform
    description: RelativePath | None = None  # The robot's TOML file, or None for a built-in robot.
    splats: dict[str, RelativePath] = {}  # PLY files by link name, if the scan showed the robot.
    scanned_posture: dict[str, float] | None = Field(default=None, exclude_if=lambda joints: joints is None)
    source: Source = "assumed"  # How the pose of the base was obtained.
    residual_m: float | None = None  # The residual of the calibration that found that pose.
    # The height of the stand that is added under a base with no scanned surface to rest on.
    stand_height_m: float | None = Field(default=None, gt=0, exclude_if=lambda height: height is None)
    motors: Motors | None = Field(default=None, exclude_if=lambda motors: motors is None)
    # Corrections, which override the robot's model: each arm joint's start position, and the pads' friction.
    home: dict[str, float] | None = Field(default=None, exclude_if=lambda joints: joints is None)
    finger_friction: float | None = Field(default=None, ge=0, exclude_if=lambda friction: friction is None)
    # The colors that replace the model's, by link and then by the model's own color, as in "#ffd11f".
    colors: dict[str, dict[HexColor, Vector]] = Field(default={}, exclude_if=lambda colors: not colors)
    gloss: float | None = Field(default=None, ge=0, le=1, exclude_if=lambda gloss: gloss is None)


class StoredWarnings(Record):
    """The warnings as `scene.json` stores them: a list of texts, and a list of structured records."""

    warnings: list[str]
    warning_records: list[BuildWarning] = []


class InferredShare(Record):
    """How much of a policy camera's images shows something that no photo of the scan saw."""

    camera: str
    shares: dict[str, float]  # By moment of an episode, such as "start" or "grasp".
    mostly: Literal["object", "support", "surroundings"]  # What most of those pixels show.
    object: str | None = None  # The object's name, if they mostly show one.


class Quality(Record):
    """Rendering metrics on held-out color frames. They are None if the scan has too few frames."""

    held_out_frames: int = 0
    psnr_db: float | None = None
    aligned_psnr_db: float | None = None  # With each frame's pose and exposure fitted to the splats.
    median_depth_error_m: float | None = None
    workspace_psnr_db: float | None = None  # The aligned PSNR over the workspace's pixels only.
    workspace_depth_error_m: float | None = None
    perceptual_distance: float | None = None  # Between DINOv2 features, on the aligned frames.
    workspace_perceptual_distance: float | None = None
    inferred: list[InferredShare] = Field(default=[], exclude_if=lambda cameras: not cameras)
    splat_count: int = 0
    warning_records: list[BuildWarning] = Field(default=[], exclude_if=lambda records: not records)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        """The text of each warning."""
        return [record.text for record in self.warning_records]

    @model_validator(mode="before")
    @classmethod
    def _match_records_to_sentences(cls, fields: Any) -> Any:
        """Pair each stored warning text with its `BuildWarning`, which is created if it is missing."""
        if not isinstance(fields, dict) or "warnings" not in fields:
            return fields
        stored = StoredWarnings.model_validate(fields)
        by_text = {record.text: record for record in stored.warning_records}
        records = [by_text.get(text) or migrate_warning(text) for text in stored.warnings]
        return fields | {"warning_records": records}


class ColorRegistration(Record):
    """The estimated difference between the true color camera and the scan's stated calibration."""

    focal_scale: float  # The estimated focal length divided by the stated one.
    principal_shift_px: Pair
    color_from_depth: Transform
    lag_frames: float  # How much later than its depth image a color image was taken.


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
    poses: str = "given"  # Either "given" or "tracked".
    splats: str | None = None  # The name of the splat file, if the splats were imported.
    segmenter: Literal["sam2", "masks", "geometry"] = "geometry"  # What segmented the objects.
    color_registration: ColorRegistration | None = None  # None if the stated calibration was kept.
    marks_inferred: bool = False  # Whether the build marked the splats that it guessed.
    splat_filter: Literal["mip", "dilation"] = "dilation"  # The anti-aliasing that the splats are meant for.


class Edits(Record):
    """A record of the applied corrections, so that a corrections file can be applied again or extended."""

    renamed: dict[str, str] = {}  # From each earlier name to the present one.
    gone: list[str] = []  # The names of objects that were dropped, merged or split.
    added: list[str] = []  # The names of objects that were added.
    placed: list[str] = []  # The names of objects that were given a position or a heading.
    reshaped: list[str] = []  # Each merge, split and extraction, as JSON.
    # For each extraction in `reshaped`, the lowest and highest corner of what it found, in the scene frame.
    extracted: dict[str, tuple[Vector, Vector]] = Field(default={}, exclude_if=lambda bounds: not bounds)
    dropped_cameras: list[str] = Field(default=[], exclude_if=lambda names: not names)
    # A digest of the scan of the empty table, if one has replaced the background's guesses.
    background_scan: str | None = Field(default=None, exclude_if=lambda digest: digest is None)
    dropped_fill: bool = Field(default=False, exclude_if=lambda dropped: not dropped)


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    scene_from_scan: Transform
    background: Background
    supports: list[Support] = Field(min_length=1)  # The first is the main one, with its top at z = 0.
    objects: list[SceneObject]
    fixtures: list[SceneObject] = []  # Objects that were fixed where they stand.
    edits: Edits = Edits()
    light: Light | None = None  # Without one, shadows are as scanned and nothing casts new ones.
    # Without it, the light that shades meshes and turned objects is estimated from the background's splats.
    illumination: FittedIllumination | None = Field(default=None, exclude_if=lambda light: light is None)
    workspace: Workspace
    scan_cameras: list[Camera] = []  # Some of the scan's own views. The splats look best near them.
    held_out_cameras: list[Camera] = []  # Some of the views that `quality` comes from, with their photos.
    cameras: list[Camera] = []  # The cameras whose images a policy receives.
    robot: Robot | None = None
    quality: Quality = Quality()
    built_from: Provenance

    def files(self) -> list[str]:
        """Return the relative path of every file that the manifest names."""
        names = [self.background.splats, self.background.collision, self.background.fill]
        names += [name for entry in self.objects + self.fixtures for name in entry.files()]
        names += [camera.photo for camera in self.held_out_cameras]
        names += [camera.backdrop.photo for camera in self.cameras if camera.backdrop]
        names += [self.robot.description, *self.robot.splats.values()] if self.robot else []
        return [name for name in names if name]

    def without_fill(self) -> Self:
        """Return a copy whose background is only what was scanned."""
        return self.model_copy(update={"background": self.background.model_copy(update={"fill": None})})

    def require_robot(self) -> Robot:
        """Return the scene's robot, or raise `InputError` if it has none."""
        if self.robot is None:
            raise InputError("The scene has no robot. Give it one with `simbridge edit`.")
        return self.robot

    def find_warnings(self, code: str, subject: str | None = None) -> list[BuildWarning]:
        """Return the warnings that have this code and this subject."""
        records = self.quality.warning_records
        return [record for record in records if (record.code, record.subject) == (code, subject)]

    def with_warnings(self, *warnings: BuildWarning) -> Self:
        """Return a copy that also has these warnings, each of them once."""
        return self._replace_warnings(list(dict.fromkeys([*self.quality.warning_records, *warnings])))

    def without_warnings(self, code: str, subject: str | None = None) -> Self:
        """Return a copy without the warnings that have this code and this subject."""
        outdated = self.find_warnings(code, subject)
        records = self.quality.warning_records
        return self._replace_warnings([record for record in records if record not in outdated])

    def _replace_warnings(self, records: list[BuildWarning]) -> Self:
        quality = self.quality.model_copy(update={"warning_records": records})
        return self.model_copy(update={"quality": quality})

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        names = [entry.name for entry in self.objects + self.fixtures]
        if len(set(names)) < len(names):
            raise ValueError(f"objects need different names, not {', '.join(names)}")
        return self
