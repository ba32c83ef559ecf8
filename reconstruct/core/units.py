"""Parse the units in the column headings of logs, such as `x (mm)`, `t [s]` and `yaw_deg`."""

import math
import re

METERS_PER_UNIT = {
    **dict.fromkeys(("m", "meter", "meters", "metre", "metres"), 1.0),
    **dict.fromkeys(("mm", "millimeters", "millimetres"), 0.001),
    **dict.fromkeys(("in", "inch", "inches"), 0.0254),
    "cm": 0.01,
}
RADIANS_PER_UNIT = {
    **dict.fromkeys(("rad", "radians"), 1.0),
    **dict.fromkeys(("deg", "degrees", "\N{DEGREE SIGN}"), math.pi / 180),
}
SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"), 1e-6),
    "ms": 1e-3,
    "ns": 1e-9,
}
UNITS = METERS_PER_UNIT | RADIANS_PER_UNIT | SECONDS_PER_UNIT


def split_unit(heading: str) -> tuple[str, str]:
    """Split a heading into its name, in lower case with underscores, and its unit, which may be empty."""
    words = re.findall(r"[^\W_]+|\N{DEGREE SIGN}", heading.lower())
    if len(words) > 1 and words[-1] in UNITS:
        return "_".join(words[:-1]), words[-1]
    return "_".join(words), ""
