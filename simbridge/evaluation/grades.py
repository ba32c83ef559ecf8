"""The grades of an evaluation's scenes, which every leaderboard shows."""

import logging
from collections import Counter
from collections.abc import Mapping

from reconstruct.runtime.progress import report_if_slow
from simbridge.evaluation.grading import GRADE_LEVELS, POOR, Grade, grade_scene
from simbridge.rollout.episode import SceneTask
from simbridge.rollout.settings import EnvSpec

logger = logging.getLogger(__name__)

MAX_SCENES_NAMED = 3


def grade_scenes(settings: Mapping[SceneTask, EnvSpec]) -> dict[str, Grade]:
    """Grade each scene as `simbridge grade` does, and warn of those that are poor."""
    configs = {place.scene: setting.config for place, setting in settings.items()}
    with report_if_slow("Grading scenes") as activity:
        grades = {
            name: grade_scene(config.folder, config.manifest)
            for name, config in activity.count(configs.items(), len(configs))
        }
    if poor := [name for name, found in grades.items() if found.level == POOR]:
        logger.warning("Graded poor: %s. `simbridge grade` says how to mend a scene.", ", ".join(poor))
    return grades


def find_worst_level(grades: Mapping[str, Grade]) -> str:
    return max((found.level for found in grades.values()), key=GRADE_LEVELS.index, default="")


def describe_grades(grades: Mapping[str, Grade]) -> str:
    """Return one line with the grades and the worst finding of each poor scene, or "" without any."""
    if not grades:
        return ""
    counts = Counter(found.level for found in grades.values())
    poor = [
        (name, found.list_worst_first()[0].finding) for name, found in grades.items() if found.level == POOR
    ]
    if len(grades) == 1:
        sentences = [f"Scene grade: {find_worst_level(grades)}.", *(finding for _, finding in poor)]
    else:
        tally = ", ".join(f"{counts[level]} {level}" for level in reversed(GRADE_LEVELS) if counts[level])
        named = [f"{name}: {finding}" for name, finding in poor[:MAX_SCENES_NAMED]]
        sentences = [f"Scene grades: {tally}.", *named]
    if poor:
        sentences.append("Scores in a poor scene may say little about the real one.")
    return " ".join(sentences)
