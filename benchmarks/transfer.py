"""Measure whether domain randomization and co-training help a `lift` policy in a shifted world.

The design was fixed before any of its policies was trained:

1. The plain policy is trained, and is evaluated on selection seeds in ever larger shifts. The first shift in
   which it scores below `MAX_PLAIN_RATE` becomes the shifted world, or else the last shift does.
2. Only then are the other three policies trained, with the same numbers of demonstrations and steps.
3. All four are evaluated in the shifted world, on other seeds. A method helps if the 95% interval of its gain
   over the plain policy lies above zero. Each policy is trained once, so the intervals do not cover the
   variation between training runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.learning import LIFT_BOX_OPTIONS, RGB_OPTIONS, build_table_scene, run_once
from benchmarks.success_rates import (
    Outcomes,
    compute_rate,
    format_rate,
    group_outcomes,
    read_rows,
    subtract_rates,
)
from benchmarks.timing import Rows

MAX_PLAIN_RATE = 0.6
HORIZON_S = 12
# A policy executes a quarter of its action chunk, so it looks every 0.3 s.
CONTROL_RATE_HZ, ACTION_CHUNK = 10, 12
TRAINING_SEED, REAL_SEED, SELECTION_SEED, TEST_SEED = 40, 41, 42, 43

# Each parameter's value in shifts 1 to 5: an ever darker and warmer room, with more clutter, and cameras that
# are ever farther from their stored poses. Shift 1 lies inside the default ranges of domain randomization,
# mostly at their ends. In later shifts, the parameters that grow lie outside those ranges, and the constant
# ones stay inside. A camera's translation and rotation have the same sign, since otherwise they would cancel.
SHIFTS = {
    "camera.exposure_ev": (-0.8, -1.1, -1.4, -1.7, -2.0),
    "camera.white_balance_mired": (50, 70, 90, 120, 150),
    "environment.hue_rad": (0.2, 0.25, 0.3, 0.35, 0.4),
    "environment.fixed.camera_x_m": (0.03, 0.04, 0.05, 0.065, 0.08),
    "environment.fixed.camera_yaw_rad": (0.05, 0.065, 0.08, 0.1, 0.12),
    "environment.wrist.camera_x_m": (0.005, 0.007, 0.009, 0.012, 0.015),
    "environment.wrist.camera_yaw_rad": (0.03, 0.045, 0.06, 0.08, 0.1),
    "environment.distractors": (2, 3, 4, 5, 6),
    "camera.light_x_rad": (0.25,) * 5,
    "camera.light_y_rad": (-0.25,) * 5,
    "camera.noise_levels": (4,) * 5,
    "motors.delay_s": (0.03,) * 5,
    f"contact.{LIFT_BOX_OPTIONS[-1]}.friction": (0.4,) * 5,
}
LEVELS = range(1, 6)


@dataclass(frozen=True)
class Sizes:
    demonstrations: int
    real_demonstrations: int
    steps: int
    selection_episodes: int
    test_episodes: int


FULL_SIZES = Sizes(
    demonstrations=150, real_demonstrations=20, steps=2000, selection_episodes=40, test_episodes=80
)


def transfer(data: Path, out: Path) -> Rows:
    return compare_methods(build_table_scene(out, 0), FULL_SIZES, out / "transfer")


def compare_methods(scene: Path, sizes: Sizes, out: Path) -> Rows:
    yield ["Policy", "Shift", "Seeds", "Successes (95% interval)", "Points above plain", "Helps"]
    out.mkdir(parents=True, exist_ok=True)
    task = scene, *LIFT_BOX_OPTIONS, "--horizon", HORIZON_S

    def collect(name: str, *options: object) -> Path:
        fixed = "--image-size", 64, "--control-rate", CONTROL_RATE_HZ
        run_once(out, name, "collect", *task, *RGB_OPTIONS, *fixed, *options)
        return out / name

    def train(name: str, *options: object) -> None:
        fixed = "--steps", sizes.steps, "--seed", TRAINING_SEED, "--evaluations", 0, "--chunk", ACTION_CHUNK
        run_once(out, name, "train", *task, *RGB_OPTIONS, *fixed, *options)

    def evaluate(
        name: str, policies: Sequence[str], level: int, episodes: int, seed: int
    ) -> dict[str, Outcomes]:
        options: list[object] = ["--ranges", write_shift(level, out), "--episodes", episodes, "--seed", seed]
        for policy in policies:
            options += ["--policy", f"{policy}={out / policy}"]
        run_once(out, name, "eval", *task, *options, "--videos", 0, "--real-starts", 0)
        return group_outcomes(read_rows(out / name / "episodes.csv"))

    def score_plain(level: int) -> Outcomes:
        return evaluate(f"selection-{level}", ["plain"], level, sizes.selection_episodes, SELECTION_SEED)[
            "plain"
        ]

    simulated = "--episodes", sizes.demonstrations, "--noise", 0.8, "--seed", TRAINING_SEED
    plain_data = collect("plain-data", *simulated)
    train("plain", "--data", plain_data)
    scores = climb_shifts(score_plain)
    for level, outcomes in scores.items():
        yield ["plain", str(level or "None"), "Selection", format_rate(outcomes), "", ""]

    level = max(scores)
    randomized_data = collect("randomized-data", *simulated, "--randomize")
    # These imitate human demonstrations: there are few, and they have no action noise.
    real = "--episodes", sizes.real_demonstrations, "--seed", REAL_SEED, "--ranges", write_shift(level, out)
    real_data = collect("shifted-data", *real)
    methods = {
        "randomized": ("--data", randomized_data),
        "co-trained": ("--data", plain_data, "--real", real_data),
        "both": ("--data", randomized_data, "--real", real_data),
    }
    for name, options in methods.items():
        train(name, *options)
    results = evaluate("test", ["plain", *methods], level, sizes.test_episodes, TEST_SEED)
    yield ["plain", str(level), "Test", format_rate(results["plain"]), "", ""]
    for name in methods:
        gain = subtract_rates(results[name], results["plain"])
        yield [
            name,
            str(level),
            "Test",
            format_rate(results[name]),
            str(gain),
            "Yes" if gain.low > 0 else "Not shown",
        ]


def climb_shifts(score: Callable[[int], Outcomes]) -> dict[int, Outcomes]:
    """Score a policy without a shift (level 0), and then at each level until one is hard enough."""
    scores = {0: score(0)}
    for level in LEVELS:
        scores[level] = score(level)
        if compute_rate(scores[level]) < MAX_PLAIN_RATE:
            break
    return scores


def write_shift(level: int, folder: Path) -> Path:
    """Write a shift as a file for `--ranges`. Level 0 is the stored scene."""
    lines = [f'"{key}" = {values[level - 1]}\n' for key, values in SHIFTS.items()] if level else []
    path = folder / f"shift-{level}.toml"
    path.write_text('others = "exact"\n' + "".join(lines))
    return path
