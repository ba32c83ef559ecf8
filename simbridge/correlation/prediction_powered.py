"""Prediction-powered inference (PPI): estimate a real rate from few paired trials and many simulated ones.

With outcomes of 0 and 1, the estimator with the best weight on the simulator (PPI++, Angelopoulos, Duchi and
Zrnic 2023) is P(sim succeeds) P(real | it did) + P(sim fails) P(real | it did not). PPI's usual interval
needs far more real trials than are practical. The interval here follows Clopper-Pearson: each end is a
quantile of beta distributions, after adding one failure (lower end) or one success (upper end).
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from simbridge.core.proportions import TAIL_PROBABILITY, Interval, clopper_pearson_interval
from simbridge.correlation.rates import SETUP_FIELDS, Rate, TrialResult
from simbridge.tables.rows import join_first

BETA_DRAWS = 20_000
MIN_PAIRED_TRIALS = 5
MIN_PSEUDOCOUNT = 1e-9
MAX_START_DIFFERENCE = 0.0025  # In meters, radians or seconds. Sheets hold three decimals.
START_MISMATCH_MESSAGE = (
    "Some real trials had another initial state or time limit than the simulated episode with their seed "
    "({}). They count in the rates, but are not paired. The scene or the horizon has changed since the "
    "sheet was written."
)


@dataclass(frozen=True)
class PpiEstimate:
    task: str
    policy: str
    paired_trials: int
    same_outcome: int  # The number of pairs whose simulated and real outcomes agree.
    real: float
    interval: Interval
    real_only: Interval  # From the real trials alone. Where pairing gains nothing, `interval` is this one.
    paired_by: str = "seed"  # Either "seed", or "episode" if the tables have no seeds.


def estimate_with_ppi(
    task: str, policy: str, sim: Rate, real: Rate, rng: np.random.Generator
) -> PpiEstimate | None:
    """Estimate a policy's real success rate, or return None if too few trials share an initial state."""
    paired_by, outcomes = _pair_outcomes(sim.outcomes, real.outcomes)
    if len(outcomes) < MIN_PAIRED_TRIALS or not sim.trials or not real.trials:
        return None
    counts = np.zeros((2, 2))  # By the simulated outcome, then the real one.
    np.add.at(counts, tuple(np.array(outcomes, int).T), 1)
    share = rng.beta(sim.successes + 0.5, sim.trials - sim.successes + 0.5, BETA_DRAWS)
    weights = np.array([1 - share, share])

    def end(imagined: int, quantile: float) -> float:
        padded = counts[..., None] + weights[:, None] * (np.arange(2) == imagined)[:, None] + MIN_PSEUDOCOUNT
        return float(np.quantile((weights * rng.beta(padded[:, 1], padded[:, 0])).sum(0), quantile))

    low = end(0, TAIL_PROBABILITY) if counts[:, 1].any() else 0.0
    high = end(1, 1 - TAIL_PROBABILITY) if counts[:, 0].any() else 1.0
    conditional = np.where(counts.any(1), counts[:, 1] / np.maximum(counts.sum(1), 1), real.value)
    estimate = float(conditional @ (1 - sim.value, sim.value))
    real_only = clopper_pearson_interval(real.successes, real.trials)
    if high - low >= real_only[1] - real_only[0] or not low <= estimate <= high:
        estimate, (low, high) = real.value, real_only
    agreeing = int(counts.trace())
    return PpiEstimate(task, policy, len(outcomes), agreeing, estimate, (low, high), real_only, paired_by)


def list_pairing_limits(tasks: Mapping[str, Mapping[str, tuple[Rate, Rate]]]) -> Iterator[str]:
    """Yield warnings where sim and real trials are unpaired, or are paired by episode number alone."""
    names = defaultdict(list)
    for task, pairs in tasks.items():
        for policy, (sim, real) in pairs.items():
            if limit := _describe_limit(sim.outcomes, real.outcomes):
                names[limit].append(f"{policy} on {task}")
            if not all(_has_same_start(*pair) for pair in _match_trials(sim.outcomes, real.outcomes)[1]):
                names[START_MISMATCH_MESSAGE].append(f"{policy} on {task}")
    return (limit.format(join_first(listed, 3)) for limit, listed in names.items())


def _describe_limit(sim: Sequence[TrialResult], real: Sequence[TrialResult]) -> str | None:
    sides = {"simulated": sim, "real": real}
    lacking = [side for side, trials in sides.items() if not any(t.seed or _get_episode(t) for t in trials)]
    if len(lacking) == len(sides):
        return None
    prefix = "There is no prediction-powered estimate ({}): "
    if lacking:
        return prefix + f"the {lacking[0]} results have no row for each trial with its seed or episode."
    paired_by, outcomes = _pair_outcomes(sim, real)
    if len(outcomes) < MIN_PAIRED_TRIALS:
        return prefix + "fewer than five real trials match one simulated episode in scene and initial state."
    if paired_by == "episode":
        return (
            "Trials are paired by their episode numbers alone, for lack of seeds ({}). "
            "The prediction-powered estimate needs the same number to mean the same start."
        )
    return None


def _get_episode(trial: TrialResult) -> str:
    return trial.number if trial.is_episode else ""


def _pair_outcomes(
    sim: Sequence[TrialResult], real: Sequence[TrialResult]
) -> tuple[str, list[tuple[float, float]]]:
    """Return the column used for pairing, and the (sim, real) outcomes of trials with one initial state."""
    by, pairs = _match_trials(sim, real)
    return by, [(one.success, other.success) for one, other in pairs if _has_same_start(one, other)]


def _match_trials(
    sim: Sequence[TrialResult], real: Sequence[TrialResult]
) -> tuple[str, list[tuple[TrialResult, TrialResult]]]:
    """Pair sim and real trials of one setup by seed, or by episode number if some seeds are missing."""
    both = [*sim, *real]
    by_episode = all(map(_get_episode, both)) and not all(trial.seed for trial in both)
    setups = {trial.setup for trial in both}
    stated = [field for field in SETUP_FIELDS if all(setup.list_names(field) for setup in setups)]
    names = {setup: tuple(setup.list_names(field) for field in stated) for setup in setups}

    def start(trial: TrialResult) -> tuple[str, object]:
        return trial.number if by_episode else trial.seed, names[trial.setup]

    times = Counter(map(start, sim))
    simulated = {start(trial): trial for trial in sim if start(trial)[0] and times[start(trial)] == 1}
    pairs = [(simulated[start(trial)], trial) for trial in real if start(trial) in simulated]
    alike = [(one, other) for one, other in pairs if one.seed == other.seed or not (one.seed and other.seed)]
    return "episode" if by_episode else "seed", alike


def _has_same_start(one: TrialResult, other: TrialResult) -> bool:
    """Return whether the time limits and initial states agree, as far as both tables give them."""
    for cells in zip(one.start, other.start, strict=False):
        if all(cells) and cells[0] != cells[1]:
            first, second = map(_read_numbers, cells)
            if len(first) != len(second) or not np.allclose(first, second, rtol=0, atol=MAX_START_DIFFERENCE):
                return False
    return True


def _read_numbers(cell: str) -> list[float]:
    """Parse a list such as [0.1, 0.2], or a single number, which may have a decimal comma."""
    text = cell if cell.startswith("[") else cell.replace(",", ".")
    return [float(number) for number in re.findall(r"-?[0-9]+(?:\.[0-9]+)?", text)]
