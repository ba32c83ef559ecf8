"""Plant one fault in a simulated robot, and check whether `diagnose` names its source from the log.

The log holds no parameter values. The faults have their own sizes and directions, and some are of kinds that
`diagnose` never tries.
"""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.learning import LIFT_BOX_OPTIONS, build_table_scene, train_plain_policy
from benchmarks.product import run_simbridge
from benchmarks.timing import Rows
from simbridge.evaluation.evaluator import EvaluationConfig, Evaluator
from simbridge.randomization.parameters import GAP_SOURCES
from simbridge.rollout.episode import Episode, Trial, derive_episode_seed
from simbridge.tables.writing import write_csv

CASES, TRIALS, SEED = 20, 20, 1
# A fault counts only if it breaks the policy this often in its first trials.
FIRST_TRIALS, MIN_FAILURES = 6, 2
TARGET, HORIZON_S = LIFT_BOX_OPTIONS[-1], 8

# The range of each fault. A fault marked ± gets a random sign.
FAULT_RANGES = {
    "camera": {
        "±exposure_ev": (1, 2.5),
        "±white_balance_mired": (80, 200),
        "latency_s": (0.2, 0.5),
        "noise_levels": (20, 50),
    },
    "motors": {
        "delay_s": (0.12, 0.3),
        "lag_s": (0.1, 0.3),
        "speed_share": (0.03, 0.1),
        "dead_band_rad": (0.01, 0.03),
    },
    "contact": {
        f"{TARGET}.friction": (0.005, 0.05),
        f"{TARGET}.mass_kg": (2, 8),
        f"{TARGET}.scale": (1.25, 1.7),
    },
    "environment": {
        "±camera_x_m": (0.03, 0.07),
        "±camera_yaw_rad": (0.1, 0.3),
        "±base_y_m": (0.04, 0.1),
        "±hue_rad": (1, 2.5),
    },
}


def planted_faults(data: Path, out: Path) -> Rows:
    yield ["Planted", "Successes", "Named", "From outcomes alone"]
    scene, policy = build_table_scene(out, 0), train_plain_policy(out)
    config, correct = (
        EvaluationConfig([scene], ["lift"], {"plain": policy}, target=TARGET, horizon=HORIZON_S),
        np.zeros(2, int),
    )
    with closing(Evaluator(config, journal=out / "planted.jsonl")) as evaluator:
        (place,) = evaluator.env_specs
        for case in range(CASES):
            source = GAP_SOURCES[case % len(GAP_SOURCES)]
            for fault in _sample_faults(source, np.random.default_rng([SEED, case])):
                trials = [
                    Trial(
                        *place,
                        "plain",
                        n,
                        derive_episode_seed(1000 * SEED + case + 1, n),
                        (fault,),
                        record_metrics=True,
                    )
                    for n in range(TRIALS)
                ]
                if sum(not each.success for each in evaluator.run(trials[:FIRST_TRIALS])) >= MIN_FAILURES:
                    break
            episodes = evaluator.run(trials)
            named = [_diagnose_source(out, scene, policy, episodes, measured) for measured in (True, False)]
            correct += np.equal(named, source)
            yield ["{} = {:.3g}".format(*fault), f"{sum(each.success for each in episodes)}/{TRIALS}", *named]
    yield ["Right", "", *(f"{number}/{CASES}" for number in correct)]


def _sample_faults(source: str, rng: np.random.Generator) -> Iterator[tuple[str, float]]:
    while True:
        name = str(rng.choice(list(FAULT_RANGES[source])))
        sign = rng.choice([-1, 1]) if name.startswith("±") else 1
        yield f"{source}.{name.lstrip('±')}", float(sign * rng.uniform(*FAULT_RANGES[source][name]))


def _diagnose_source(out: Path, scene: Path, policy: Path, episodes: list[Episode], measured: bool) -> str:
    """Write the episodes as a real log, with metrics if `measured`, and return the diagnosed source."""
    rows = [
        {"success": int(each.success), "failure": each.failure}
        | ({"duration_s": len(each.actions) / each.control.rate, **each.metrics} if measured else {})
        for each in episodes
    ]
    write_csv(out / "planted.csv", rows)
    options = "--policy", policy, "--horizon", HORIZON_S, "--real", out / "planted.csv"
    run_simbridge("diagnose", scene, *LIFT_BOX_OPTIONS, *options, "-o", out / "diagnosis")
    return str(json.loads((out / "diagnosis" / "diagnosis.json").read_text())["verdict"]["source"])
