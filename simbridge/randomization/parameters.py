"""Every setting of the gap's models, with the range that randomisation gives it in a scene.

The ranges are judgements of what varies in a laboratory, not measurements.
docs/randomisation.md has the models.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from reconstruct.scene.manifest import Camera, Manifest, PhysicalValue, SceneObject
from reconstruct.scene.mass_properties import DEFAULT_MASS_UNCERTAINTY, get_mass_range

GAP_SOURCES = ("camera", "motors", "contact", "environment")

# Which observations show a setting. Those that move bodies show in all.
Visibility = Literal["rgb", "depth", "views", "all"]

MIN_STACK_HEIGHT_M = 0.005  # An object whose underside is this much above another's may be resting on it.
MAX_UNSEEN_FRACTION = 0.3  # A share of an object's surface.
MIN_IDENTIFIED_SPREAD = 0.05  # The share by which even a well identified motor varies, as it warms and wears.
MAX_IDENTIFIED_SPREAD = 0.5  # The share by which an identified motor's value varies at most.


class Range(NamedTuple):
    nominal: float  # The scene's own value, or that of a flawless part.
    low: float
    high: float


@dataclass(frozen=True)
class DomainParameter:
    source: str
    name: str
    # Gives those that each have their own value, by name. Where the scene has one value, the name is empty.
    list_subjects: Callable[[Manifest], dict[str, Any]]
    default_range: Callable[[Any], Range]  # Of one subject.
    bounds: tuple[float, float]  # Of what a user may ask for.
    visibility: Visibility = "all"
    is_integer: bool = False

    def key(self, subject: str) -> str:
        return f"{self.source}.{subject}.{self.name}" if subject else f"{self.source}.{self.name}"


def _list_scene(manifest: Manifest) -> dict[str, Any]:
    return {"": manifest}


def _make_lister(*fields: str) -> Callable[[Manifest], dict[str, Any]]:
    return lambda manifest: {entry.name: entry for field in fields for entry in getattr(manifest, field)}


def _list_rigid_objects(manifest: Manifest) -> dict[str, SceneObject]:
    return {entry.name: entry for entry in manifest.objects if entry.kind == "rigid"}


def _list_unstacked_objects(manifest: Manifest) -> dict[str, SceneObject]:
    """The rigid objects that neither carry another nor rest on one, so they can be moved or resized alone."""

    def stacked(one: SceneObject, other: SceneObject) -> bool:
        apart = np.subtract(one.scene_from_object, other.scene_from_object)[:3, 3]
        lower, upper = (other, one) if apart[2] > 0 else (one, other)
        near = np.linalg.norm(apart[:2]) < np.linalg.norm(lower.size[:2]) / 2 + min(upper.size[:2]) / 4
        return bool(near and MIN_STACK_HEIGHT_M < abs(apart[2]) < lower.size[2] + 2 * MIN_STACK_HEIGHT_M)

    others = manifest.objects + manifest.fixtures
    return {
        name: one
        for name, one in _list_rigid_objects(manifest).items()
        if not any(stacked(one, o) for o in others)
    }


def _symmetric_range(wide: float, narrow: float = 0.0, known: Callable[[Any], bool] = lambda _: False) -> Any:
    """About 0."""
    return lambda subject: Range(0.0, *np.multiply((-1, 1), narrow if known(subject) else wide).tolist())


def _range_up_to(high: float) -> Callable[[Any], Range]:
    return lambda _: Range(0.0, 0.0, high)


def _physical_range(field: str, wide: float, narrow: float, relative: bool = True) -> Callable[[Any], Range]:
    def around(subject: Any) -> Range:
        held = getattr(subject, field)
        half = (wide if held.source == "assumed" else narrow) * (held.value if relative else 1.0)
        if held.uncertainty is not None:
            half = min(
                max(half * bool(held.uncertainty), held.uncertainty), wide * (held.value if relative else 1.0)
            )
        half = min(half, held.value, np.inf if relative else 1 - held.value)
        return Range(held.value, held.value - half, held.value + half)

    return around


def _mass_range(entry: SceneObject) -> Range:
    if entry.mass.source == "assumed" and entry.mass.range is not None:
        return Range(entry.mass.value, *get_mass_range(entry.mass))
    return _physical_range("mass", DEFAULT_MASS_UNCERTAINTY, 0.03)(entry)


def _list_joints(manifest: Manifest) -> dict[str, Any]:
    """Those that were identified, each with its values; or else all as one, with none."""
    motors = manifest.robot and manifest.robot.motors
    return dict(motors.joints) if motors else {"": {}}


def _motor_range(held: PhysicalValue[float] | None, usual: float, least: float = 0.0) -> Range:
    """Up to `usual` for a value that is assumed, and about the value for one that is identified.

    A wide interval says that the logs were poor, not that the motor varies, so its effect is limited.
    """
    value = held.value if held else 0.0
    if held is None or held.uncertainty is None:
        return Range(value, value, max(value, usual) if usual else value)
    widest = max(usual / 2, MAX_IDENTIFIED_SPREAD * abs(value))
    half = max(min(held.uncertainty, widest), MIN_IDENTIFIED_SPREAD * abs(value))
    return Range(value, max(value - half, least), value + half)


def _make_servo_parameter(name: str, bounds: tuple[float, float], usual: float = 0.0) -> DomainParameter:
    return DomainParameter(
        "motors", name, _list_joints, lambda own: _motor_range(own.get(name), usual, bounds[0]), bounds
    )


def _delay_range(manifest: Manifest) -> Range:
    motors = manifest.robot and manifest.robot.motors
    return _motor_range(motors.delay_s if motors else None, 0.07)


def _center_of_mass_range(axis: int) -> Callable[[SceneObject], Range]:
    def around(entry: SceneObject) -> Range:
        half = entry.size[axis] * (0.1 if entry.center_of_mass.source == "assumed" else 0.02)
        return Range(0.0, -half, half)

    return around


def _scale_range(entry: SceneObject) -> Range:
    half = 0.05 if entry.unseen is not None and entry.unseen.share > MAX_UNSEEN_FRACTION else 0.02
    return Range(1.0, 1 - half, 1 + half)


def _camera_pose_range(placed: float, on_tool: float, guessed: float) -> Callable[[Camera], Range]:
    def around(camera: Camera) -> Range:
        half = placed if camera.calibrated else on_tool if camera.mount == "tool" else guessed
        return Range(0.0, -half, half)

    return around


def _is_color_calibrated(camera: Camera) -> bool:
    return camera.color_map is not None


def _is_light_known(manifest: Manifest) -> bool:
    return manifest.light is not None and manifest.light.source != "assumed"


def _is_base_known(manifest: Manifest) -> bool:
    return manifest.robot is not None and manifest.robot.source != "assumed"


_list_cameras, _list_fixtures = _make_lister("cameras"), _make_lister("fixtures")
_list_surfaces = _make_lister("supports", "fixtures", "objects")
_SHIFT_BOUNDS_M, _ANGLE_BOUNDS_RAD, _TIME_BOUNDS_S = (-1.0, 1.0), (-np.pi, np.pi), (0.0, 2.0)
AXES, CAMERA_ROTATIONS = "xyz", ("pitch", "yaw", "roll")  # A camera's turns, about its own x, y and z.
MAX_DISTRACTORS = 6

_PARAMETER_TABLE = (
    DomainParameter(
        "camera",
        "exposure_ev",
        _list_cameras,
        _symmetric_range(0.8, 0.25, _is_color_calibrated),
        (-8, 8),
        "rgb",
    ),
    DomainParameter(
        "camera",
        "white_balance_mired",
        _list_cameras,
        _symmetric_range(50, 15, _is_color_calibrated),
        (-400, 400),
        "rgb",
    ),
    DomainParameter("camera", "noise_levels", _list_cameras, _range_up_to(5.0), (0, 100), "rgb"),
    DomainParameter("camera", "shutter_s", _list_cameras, _range_up_to(0.02), _TIME_BOUNDS_S, "rgb"),
    DomainParameter("camera", "latency_s", _list_cameras, _range_up_to(0.05), _TIME_BOUNDS_S, "views"),
    DomainParameter("camera", "depth_noise_m", _list_cameras, _range_up_to(0.004), (0, 0.2), "depth"),
    DomainParameter("camera", "depth_holes", _list_cameras, _range_up_to(0.1), (0, 1), "depth"),
    DomainParameter("camera", "depth_step_m", _list_cameras, _range_up_to(0.003), (0, 0.2), "depth"),
    *(
        DomainParameter(
            "camera",
            f"light_{axis}_rad",
            _list_scene,
            _symmetric_range(0.6, 0.25, _is_light_known),
            (-1.5, 1.5),
            "rgb",
        )
        for axis in "xy"
    ),
    DomainParameter("camera", "flicker", _list_scene, _range_up_to(0.06), (0, 1), "rgb"),
    DomainParameter(
        "camera", "flicker_hz", _list_scene, lambda _: Range(100.0, 100.0, 100.0), (0, 10_000), "rgb"
    ),
    DomainParameter("motors", "delay_s", _list_scene, _delay_range, _TIME_BOUNDS_S),
    DomainParameter("motors", "jitter_s", _list_scene, _range_up_to(0.01), _TIME_BOUNDS_S),
    _make_servo_parameter("lag_s", _TIME_BOUNDS_S, 0.02),
    DomainParameter("motors", "backlash_rad", _list_scene, _range_up_to(0.002), (0, 0.5)),
    DomainParameter("motors", "dead_band_rad", _list_scene, _range_up_to(0.0005), (0, 0.5)),
    DomainParameter("motors", "torque_share", _list_scene, lambda _: Range(1.0, 0.8, 1.0), (0.001, 10)),
    DomainParameter("motors", "speed_share", _list_scene, lambda _: Range(1.0, 0.8, 1.0), (0.001, 10)),
    DomainParameter("motors", "sag_rad_per_nm", _list_scene, _range_up_to(1e-4), (0, 0.5)),
    DomainParameter("motors", "drift_rad", _list_scene, _range_up_to(0.0005), (0, 0.5)),
    DomainParameter("contact", "friction", _list_surfaces, _physical_range("friction", 0.5, 0.1), (0, 10)),
    DomainParameter(
        "contact",
        "restitution",
        _list_surfaces,
        _physical_range("restitution", 0.1, 0.03, relative=False),
        (0, 1),
    ),
    DomainParameter("contact", "mass_kg", _list_rigid_objects, _mass_range, (1e-4, 1e4)),
    *(
        DomainParameter(
            "contact", f"center_{axis}_m", _list_rigid_objects, _center_of_mass_range(i), _SHIFT_BOUNDS_M
        )
        for i, axis in enumerate(AXES)
    ),
    DomainParameter("contact", "scale", _list_unstacked_objects, _scale_range, (0.5, 2)),
    *(
        DomainParameter(
            "environment",
            f"object_{axis}_m",
            _list_unstacked_objects,
            _symmetric_range(0.02),
            _SHIFT_BOUNDS_M,
        )
        for axis in "xy"
    ),
    DomainParameter(
        "environment", "object_yaw_rad", _list_unstacked_objects, _symmetric_range(0.3), _ANGLE_BOUNDS_RAD
    ),
    *(
        DomainParameter(
            "environment", f"fixture_{axis}_m", _list_fixtures, _symmetric_range(0.01), _SHIFT_BOUNDS_M
        )
        for axis in "xy"
    ),
    DomainParameter(
        "environment", "fixture_yaw_rad", _list_fixtures, _symmetric_range(0.03), _ANGLE_BOUNDS_RAD
    ),
    *(
        DomainParameter(
            "environment",
            f"camera_{axis}_m",
            _list_cameras,
            _camera_pose_range(0.003, 0.005, 0.03),
            _SHIFT_BOUNDS_M,
            "views",
        )
        for axis in AXES
    ),
    *(
        DomainParameter(
            "environment",
            f"camera_{turn}_rad",
            _list_cameras,
            _camera_pose_range(0.005, 0.03, 0.05),
            _ANGLE_BOUNDS_RAD,
            "views",
        )
        for turn in CAMERA_ROTATIONS
    ),
    *(
        DomainParameter(
            "environment",
            f"base_{axis}_m",
            _list_scene,
            _symmetric_range(0.01, 0.004, _is_base_known),
            _SHIFT_BOUNDS_M,
        )
        for axis in "xy"
    ),
    DomainParameter("environment", "base_z_m", _list_scene, _symmetric_range(0.003), _SHIFT_BOUNDS_M),
    DomainParameter(
        "environment",
        "base_yaw_rad",
        _list_scene,
        _symmetric_range(0.015, 0.005, _is_base_known),
        _ANGLE_BOUNDS_RAD,
    ),
    DomainParameter(
        "environment", "distractors", _list_scene, _range_up_to(2), (0, MAX_DISTRACTORS), is_integer=True
    ),
    DomainParameter(
        "environment", "hue_rad", _list_surfaces, _symmetric_range(0.2), _ANGLE_BOUNDS_RAD, "rgb"
    ),
    DomainParameter("environment", "brightness_ev", _list_surfaces, _symmetric_range(0.4), (-8, 8), "rgb"),
    _make_servo_parameter("settle_s", _TIME_BOUNDS_S),
    _make_servo_parameter("friction_rad", (0, 0.5)),
    _make_servo_parameter("friction_rad_per_nm", (0, 10)),
    _make_servo_parameter("droop_rad_per_nm", (0, 10)),
    _make_servo_parameter("offset_rad", (-0.5, 0.5)),
    _make_servo_parameter("top_speed_rad_s", (0, 100)),
    _make_servo_parameter("top_acceleration_rad_s2", (0, 10_000)),
)
DOMAIN_PARAMETERS = {setting.name: setting for setting in _PARAMETER_TABLE}


def find_visibilities(observations: Iterable[str]) -> set[str]:
    """The `Visibility` of the settings that a policy with these observations can notice."""
    kinds = {name.partition("_")[0].replace("points", "depth") for name in observations} & {"rgb", "depth"}
    return {"all", *kinds, *["views"] * bool(kinds)}


def parse_parameter_key(key: str) -> tuple[DomainParameter, str]:
    """The setting that a key names, and its subject, whose own name may hold dots."""
    subject, _, name = key.partition(".")[2].rpartition(".")
    return DOMAIN_PARAMETERS[name], subject


DISTRACTOR_DENSITY_KG_M3 = 500.0


def _make_prism(sides: int, radii: tuple[float, float], height: float, taper: float = 1.0) -> np.ndarray:
    """Its corners, about its middle."""
    angles = (np.arange(sides) + 0.5) * 2 * np.pi / sides
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) * radii
    ends = [(ring, -height / 2), (taper * ring, height / 2)]
    return np.vstack([np.column_stack([points, np.full(sides, z)]) for points, z in ends])


DISTRACTOR_SHAPES = (
    _make_prism(4, (0.03, 0.03), 0.04),
    _make_prism(20, (0.024, 0.024), 0.06),
    _make_prism(4, (0.055, 0.025), 0.025),
    _make_prism(20, (0.03, 0.03), 0.055, taper=0.2),
    _make_prism(3, (0.035, 0.035), 0.035),
    _make_prism(6, (0.035, 0.035), 0.018),
)
assert len(DISTRACTOR_SHAPES) == MAX_DISTRACTORS
