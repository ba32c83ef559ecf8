"""Every setting of the gap's models, with the range that randomisation gives it in a scene.

The ranges are judgements of what varies in a laboratory, not measurements.
docs/randomisation.md has the models.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from reconstruct.scene.manifest import Camera, Manifest, Physical, SceneObject
from reconstruct.scene.masses import DEFAULT_MASS_DOUBT, plausible_range

SOURCES = ("camera", "motors", "contact", "environment")

# Which observations show a setting. Those that move bodies show in all.
Shows = Literal["rgb", "depth", "views", "all"]

ON_TOP = 0.005  # An object whose underside is this much above another's may be resting on it.
POORLY_SEEN = 0.3  # A share of an object's surface.
WEAR = 0.05  # The share by which even a well identified motor varies, as it warms and wears.
MAX_IDENTIFIED_SPREAD = 0.5  # The share by which an identified motor's value varies at most.


class Range(NamedTuple):
    nominal: float  # The scene's own value, or that of a flawless part.
    low: float
    high: float


@dataclass(frozen=True)
class Setting:
    source: str
    name: str
    # Gives those that each have their own value, by name. Where the scene has one value, the name is empty.
    list_subjects: Callable[[Manifest], dict[str, Any]]
    default_range: Callable[[Any], Range]  # Of one subject.
    bounds: tuple[float, float]  # Of what a user may ask for.
    visibility: Shows = "all"
    is_integer: bool = False

    def key(self, subject: str) -> str:
        return f"{self.source}.{subject}.{self.name}" if subject else f"{self.source}.{self.name}"


def _scene(manifest: Manifest) -> dict[str, Any]:
    return {"": manifest}


def _named(*fields: str) -> Callable[[Manifest], dict[str, Any]]:
    return lambda manifest: {entry.name: entry for field in fields for entry in getattr(manifest, field)}


def _rigid(manifest: Manifest) -> dict[str, SceneObject]:
    return {entry.name: entry for entry in manifest.objects if entry.kind == "rigid"}


def _loose(manifest: Manifest) -> dict[str, SceneObject]:
    """The rigid objects that neither carry another nor rest on one, so they can be moved or resized alone."""

    def stacked(one: SceneObject, other: SceneObject) -> bool:
        apart = np.subtract(one.scene_from_object, other.scene_from_object)[:3, 3]
        lower, upper = (other, one) if apart[2] > 0 else (one, other)
        near = np.linalg.norm(apart[:2]) < np.linalg.norm(lower.size[:2]) / 2 + min(upper.size[:2]) / 4
        return bool(near and ON_TOP < abs(apart[2]) < lower.size[2] + 2 * ON_TOP)

    others = manifest.objects + manifest.fixtures
    return {name: one for name, one in _rigid(manifest).items() if not any(stacked(one, o) for o in others)}


def _within(wide: float, narrow: float = 0.0, known: Callable[[Any], bool] = lambda _: False) -> Any:
    """About 0."""
    return lambda subject: Range(0.0, *np.multiply((-1, 1), narrow if known(subject) else wide).tolist())


def _up_to(high: float) -> Callable[[Any], Range]:
    return lambda _: Range(0.0, 0.0, high)


def _physical(field: str, wide: float, narrow: float, relative: bool = True) -> Callable[[Any], Range]:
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


def _mass(entry: SceneObject) -> Range:
    if entry.mass.source == "assumed" and entry.mass.range is not None:
        return Range(entry.mass.value, *plausible_range(entry.mass))
    return _physical("mass", DEFAULT_MASS_DOUBT, 0.03)(entry)


def _joints(manifest: Manifest) -> dict[str, Any]:
    """Those that were identified, each with its values; or else all as one, with none."""
    motors = manifest.robot and manifest.robot.motors
    return dict(motors.joints) if motors else {"": {}}


def _identified(held: Physical[float] | None, usual: float, least: float = 0.0) -> Range:
    """Up to `usual` for a value that is assumed, and about the value for one that is identified.

    A wide interval says that the logs were poor, not that the motor varies, so its effect is limited.
    """
    value = held.value if held else 0.0
    if held is None or held.uncertainty is None:
        return Range(value, value, max(value, usual) if usual else value)
    widest = max(usual / 2, MAX_IDENTIFIED_SPREAD * abs(value))
    half = max(min(held.uncertainty, widest), WEAR * abs(value))
    return Range(value, max(value - half, least), value + half)


def _servo(name: str, bounds: tuple[float, float], usual: float = 0.0) -> Setting:
    return Setting("motors", name, _joints, lambda own: _identified(own.get(name), usual, bounds[0]), bounds)


def _delay(manifest: Manifest) -> Range:
    motors = manifest.robot and manifest.robot.motors
    return _identified(motors.delay_s if motors else None, 0.07)


def _center(axis: int) -> Callable[[SceneObject], Range]:
    def around(entry: SceneObject) -> Range:
        half = entry.size[axis] * (0.1 if entry.center_of_mass.source == "assumed" else 0.02)
        return Range(0.0, -half, half)

    return around


def _size(entry: SceneObject) -> Range:
    half = 0.05 if entry.unseen is not None and entry.unseen.share > POORLY_SEEN else 0.02
    return Range(1.0, 1 - half, 1 + half)


def _mount(placed: float, on_tool: float, guessed: float) -> Callable[[Camera], Range]:
    def around(camera: Camera) -> Range:
        half = placed if camera.calibrated else on_tool if camera.mount == "tool" else guessed
        return Range(0.0, -half, half)

    return around


def _colors_known(camera: Camera) -> bool:
    return camera.color_map is not None


def _light_known(manifest: Manifest) -> bool:
    return manifest.light is not None and manifest.light.source != "assumed"


def _base_known(manifest: Manifest) -> bool:
    return manifest.robot is not None and manifest.robot.source != "assumed"


_cameras, _fixtures = _named("cameras"), _named("fixtures")
_surfaces = _named("supports", "fixtures", "objects")
_SHIFT, _TURN, _TIME = (-1.0, 1.0), (-np.pi, np.pi), (0.0, 2.0)
AXES, TURNS = "xyz", ("pitch", "yaw", "roll")  # A camera's turns, about its own x, y and z.
MOST_DISTRACTORS = 6

_TABLE = (
    Setting("camera", "exposure_ev", _cameras, _within(0.8, 0.25, _colors_known), (-8, 8), "rgb"),
    Setting("camera", "white_balance_mired", _cameras, _within(50, 15, _colors_known), (-400, 400), "rgb"),
    Setting("camera", "noise_levels", _cameras, _up_to(5.0), (0, 100), "rgb"),
    Setting("camera", "shutter_s", _cameras, _up_to(0.02), _TIME, "rgb"),
    Setting("camera", "latency_s", _cameras, _up_to(0.05), _TIME, "views"),
    Setting("camera", "depth_noise_m", _cameras, _up_to(0.004), (0, 0.2), "depth"),
    Setting("camera", "depth_holes", _cameras, _up_to(0.1), (0, 1), "depth"),
    Setting("camera", "depth_step_m", _cameras, _up_to(0.003), (0, 0.2), "depth"),
    *(
        Setting("camera", f"light_{axis}_rad", _scene, _within(0.6, 0.25, _light_known), (-1.5, 1.5), "rgb")
        for axis in "xy"
    ),
    Setting("camera", "flicker", _scene, _up_to(0.06), (0, 1), "rgb"),
    Setting("camera", "flicker_hz", _scene, lambda _: Range(100.0, 100.0, 100.0), (0, 10_000), "rgb"),
    Setting("motors", "delay_s", _scene, _delay, _TIME),
    Setting("motors", "jitter_s", _scene, _up_to(0.01), _TIME),
    _servo("lag_s", _TIME, 0.02),
    Setting("motors", "backlash_rad", _scene, _up_to(0.002), (0, 0.5)),
    Setting("motors", "dead_band_rad", _scene, _up_to(0.0005), (0, 0.5)),
    Setting("motors", "torque_share", _scene, lambda _: Range(1.0, 0.8, 1.0), (0.001, 10)),
    Setting("motors", "speed_share", _scene, lambda _: Range(1.0, 0.8, 1.0), (0.001, 10)),
    Setting("motors", "sag_rad_per_nm", _scene, _up_to(1e-4), (0, 0.5)),
    Setting("motors", "drift_rad", _scene, _up_to(0.0005), (0, 0.5)),
    Setting("contact", "friction", _surfaces, _physical("friction", 0.5, 0.1), (0, 10)),
    Setting("contact", "restitution", _surfaces, _physical("restitution", 0.1, 0.03, relative=False), (0, 1)),
    Setting("contact", "mass_kg", _rigid, _mass, (1e-4, 1e4)),
    *(Setting("contact", f"center_{axis}_m", _rigid, _center(i), _SHIFT) for i, axis in enumerate(AXES)),
    Setting("contact", "scale", _loose, _size, (0.5, 2)),
    *(Setting("environment", f"object_{axis}_m", _loose, _within(0.02), _SHIFT) for axis in "xy"),
    Setting("environment", "object_yaw_rad", _loose, _within(0.3), _TURN),
    *(Setting("environment", f"fixture_{axis}_m", _fixtures, _within(0.01), _SHIFT) for axis in "xy"),
    Setting("environment", "fixture_yaw_rad", _fixtures, _within(0.03), _TURN),
    *(
        Setting("environment", f"camera_{axis}_m", _cameras, _mount(0.003, 0.005, 0.03), _SHIFT, "views")
        for axis in AXES
    ),
    *(
        Setting("environment", f"camera_{turn}_rad", _cameras, _mount(0.005, 0.03, 0.05), _TURN, "views")
        for turn in TURNS
    ),
    *(
        Setting("environment", f"base_{axis}_m", _scene, _within(0.01, 0.004, _base_known), _SHIFT)
        for axis in "xy"
    ),
    Setting("environment", "base_z_m", _scene, _within(0.003), _SHIFT),
    Setting("environment", "base_yaw_rad", _scene, _within(0.015, 0.005, _base_known), _TURN),
    Setting("environment", "distractors", _scene, _up_to(2), (0, MOST_DISTRACTORS), is_integer=True),
    Setting("environment", "hue_rad", _surfaces, _within(0.2), _TURN, "rgb"),
    Setting("environment", "brightness_ev", _surfaces, _within(0.4), (-8, 8), "rgb"),
    _servo("settle_s", _TIME),
    _servo("friction_rad", (0, 0.5)),
    _servo("friction_rad_per_nm", (0, 10)),
    _servo("droop_rad_per_nm", (0, 10)),
    _servo("offset_rad", (-0.5, 0.5)),
    _servo("top_speed_rad_s", (0, 100)),
    _servo("top_acceleration_rad_s2", (0, 10_000)),
)
SETTINGS = {setting.name: setting for setting in _TABLE}


def shown_by(observations: Iterable[str]) -> set[str]:
    """The `Shows` of the settings that a policy with these observations can notice."""
    kinds = {name.partition("_")[0].replace("points", "depth") for name in observations} & {"rgb", "depth"}
    return {"all", *kinds, *["views"] * bool(kinds)}


def parts_of(key: str) -> tuple[Setting, str]:
    """The setting that a key names, and its subject, whose own name may hold dots."""
    subject, _, name = key.partition(".")[2].rpartition(".")
    return SETTINGS[name], subject
