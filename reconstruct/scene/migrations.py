"""Convert what earlier releases stored in `scene.json` to today's data model."""

import re

from reconstruct.core.warnings import COARSE_COLLISION, ROBOT_PLACEMENT, UNSTABLE_OBJECT, BuildWarning

# The sentences that were stored before warnings had codes. They describe old files, so never reword them.
STORED_SENTENCES = {
    r"(?P<subject>.+) does not stay where it stands, so it is fixed\..*": UNSTABLE_OBJECT,
    r"The convex decomposition of (?P<subject>.+) failed, so it collides as .*": COARSE_COLLISION,
    r"No place has room for the robot, so it touches the scene\..*": ROBOT_PLACEMENT,
    r"The robot cannot get above .* from any free place\..*": ROBOT_PLACEMENT,
}


def migrate_warning(text: str) -> BuildWarning:
    """Convert a warning that an earlier release stored as plain text to a `BuildWarning` with a code."""
    for pattern, code in STORED_SENTENCES.items():
        if match := re.fullmatch(pattern, text):
            return BuildWarning(code, text, match.groupdict().get("subject"))
    return BuildWarning("other", text)
