"""Vary one source of the gap at a time, and then one fault at a time, on the same starts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from reconstruct.core.errors import InputError
from simbridge.core.proportions import clopper_pearson_interval
from simbridge.diagnosis.faults import CANDIDATE_FAULTS, Fault, ParameterValues, sample_widened_ranges
from simbridge.evaluation.comparisons import compare_policies
from simbridge.evaluation.evaluator import Evaluator
from simbridge.policies.guard import InfrastructureError, PolicyError
from simbridge.randomization.parameters import DOMAIN_PARAMETERS, GAP_SOURCES, find_visibilities
from simbridge.randomization.ranges import Ranges
from simbridge.rollout.episode import Episode, Trial, derive_episode_seed
from simbridge.rollout.failures import ALL_FAILURES

RANGE_FACTORS = (1, 3)  # Of a source's own ranges.

Variation = tuple[str, Callable[[np.random.Generator], ParameterValues]]  # In words, and an episode's values.


@dataclass(frozen=True)
class Sample:
    """The episodes under one variation.

    One that the policy's own error ended is a failure. Those lost to `faults` of the infrastructure count in
    no rate.
    """

    amount: str
    episodes: Sequence[Episode]
    faults: Sequence[InfrastructureError] = ()

    @classmethod
    def of(cls, amount: str, played: Sequence[Episode]) -> Self:
        return cls(amount, [e for e in played if e.is_counted], [e.fault for e in played if e.fault])

    @property
    def errors(self) -> list[PolicyError]:
        return [episode.error for episode in self.episodes if episode.error]

    @property
    def is_usable(self) -> bool:
        """Where most episodes were lost, those that are left may be the easy ones."""
        return len(self.episodes) >= max(len(self.faults), 1)

    @property
    def errors_in_words(self) -> str:
        counts = Counter(error.kind for error in self.errors)
        return ", ".join(f"{count} {kind}" for kind, count in counts.items())

    @property
    def successes(self) -> int:
        return sum(episode.success for episode in self.episodes)

    @property
    def rate(self) -> float:
        return self.successes / max(len(self.episodes), 1)

    def to_dict(self) -> dict[str, Any]:
        counts = {name: sum(episode.failure == name for episode in self.episodes) for name in ALL_FAILURES}
        return {
            "amount": self.amount,
            "successes": self.successes,
            "trials": len(self.episodes),
            "interval": clopper_pearson_interval(self.successes, len(self.episodes))
            if self.episodes
            else None,
            "failures": {name: count for name, count in counts.items() if count},
            "policy_errors": dict(Counter(error.kind for error in self.errors)),
            "left_out": dict(Counter(fault.kind for fault in self.faults)),
        }


@dataclass(frozen=True)
class Response:
    """To a source or a fault, mild and severe. The mild one is None if the severe one did no harm."""

    name: str
    source: str
    samples: tuple[Sample | None, Sample]
    loss: float  # Of success, as the mean over both.
    p_value: float  # That the severe one differs from the scene as stored, corrected for the number tried.

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"samples": [sample.to_dict() for sample in self.samples if sample]}


@dataclass(frozen=True)
class Sensitivity:
    """The most harmful come first."""

    baseline: Sample
    sources: list[Response]
    faults: list[Response]
    unranked: list[Response]  # Most episodes of their severe form were lost to the infrastructure.

    def list_samples(self) -> list[tuple[str, Sample]]:
        """Every one that was run, with the name of what it varies."""
        responses = self.sources + self.faults + self.unranked
        return [("the scene", self.baseline)] + [(r.name, s) for r in responses for s in r.samples if s]


class SensitivityAnalyzer:
    """For an evaluator with one scene, task and policy."""

    def __init__(self, evaluator: Evaluator, episodes: int, seed: int) -> None:
        ((self.place, self.setting),), ((policy, runner),) = (
            evaluator.settings.items(),
            evaluator.runners.items(),
        )
        self._evaluator, self._shown = evaluator, find_visibilities(runner.interface.observations)
        self._trials = [
            Trial(*self.place, policy, n, derive_episode_seed(seed, n), record_metrics=True)
            for n in range(episodes)
        ]
        self.ranges = Ranges.from_manifest(self.setting.config.manifest)

    def run_variations(self, variations: Sequence[Variation]) -> list[Sample]:
        trials = [
            replace(trial, conditions=tuple(values(np.random.default_rng([trial.seed, 5])).items()))
            for _, values in variations
            for trial in self._trials
        ]
        played, count = self._evaluator.run(trials), len(self._trials)
        return [
            Sample.of(amount, played[count * n : count * (n + 1)]) for n, (amount, _) in enumerate(variations)
        ]

    def analyze(self) -> Sensitivity:
        (baseline,) = self.run_variations([("as stored", lambda _: {})])
        if not any(episode.is_complete for episode in baseline.episodes):
            raise InputError("The policy played no episode to its end. Mend the error above.")
        sources = [source for source in GAP_SOURCES if source != "camera" or "views" in self._shown]
        suspects = [
            suspect
            for suspect in CANDIDATE_FAULTS
            if DOMAIN_PARAMETERS[suspect.settings[0]].visibility in self._shown
            and suspect.list_keys(self.ranges, self.setting.target)
        ]
        tried: dict[tuple[str, str], list[Variation]] = {
            (source, source): [
                (f"{n}x its ranges", partial(sample_widened_ranges, self.ranges, source, n))
                for n in RANGE_FACTORS
            ]
            for source in sources
        }
        tried |= {
            (each.name, each.source): [self._variation(each, level) for level in (0, 1)] for each in suspects
        }
        severe = dict(zip(tried, self.run_variations([both[1] for both in tried.values()]), strict=True))
        harmful = [key for key in tried if severe[key].is_usable and severe[key].rate < baseline.rate]
        mild = dict(zip(harmful, self.run_variations([tried[key][0] for key in harmful]), strict=True))
        mild_rates = {key: sample.rate for key, sample in mild.items() if sample.is_usable}
        responses = [
            Response(
                *key,
                (mild.get(key), severe[key]),
                baseline.rate - (mild_rates.get(key, baseline.rate) + severe[key].rate) / 2,
                min(1.0, len(tried) * _compute_p_value(baseline, severe[key])),
            )
            for key in tried
            if severe[key].is_usable
        ]
        responses.sort(key=lambda response: -response.loss)
        return Sensitivity(
            baseline,
            [response for response in responses if response.name in GAP_SOURCES],
            [response for response in responses if response.name not in GAP_SOURCES],
            [
                Response(*key, (None, sample), 0.0, 1.0)
                for key, sample in severe.items()
                if not sample.is_usable
            ],
        )

    def _variation(self, suspect: Fault, level: int) -> Variation:
        return suspect.describe_size(level), partial(
            suspect.sample_values, self.ranges, self.setting.target, suspect.sizes[level]
        )


def _compute_p_value(one: Sample, other: Sample) -> float:
    outcomes: Mapping[str, Any] = {
        name: {episode.trial.number: episode.success for episode in sample.episodes}
        for name, sample in (("one", one), ("other", other))
    }
    return compare_policies(outcomes)[0].p_value
