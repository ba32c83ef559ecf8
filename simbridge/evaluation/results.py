"""The outcome of an evaluation: its episodes, and the ranking that follows from them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import binomtest

from simbridge.evaluation.episodes import Episode
from simbridge.evaluation.settings import Setting

CONFIDENCE = 0.95
DECIMALS = 4


@dataclass(frozen=True, repr=False)
class Results:
    """Printed, it is the ranking as a table."""

    settings: Mapping[str, Setting]
    episodes: Sequence[Episode]

    def rows(self) -> list[dict[str, Any]]:
        """A row for each policy over all scenes, the best first: the contents of `results.csv`.

        Policies with equal success share a rank, and the one with more progress is listed first.
        """
        by_policy = defaultdict(list)
        for episode in self.episodes:
            by_policy[episode.trial.policy].append(episode)
        rows = [self._summary(policy, episodes) for policy, episodes in by_policy.items()]
        rows.sort(key=lambda row: (-row["successes"], -row["mean_progress"]))
        counts = [row["successes"] for row in rows]
        return [row | {"rank": counts.index(row["successes"]) + 1} for row in rows]

    def episode_rows(self) -> list[dict[str, Any]]:
        """A row for each episode: the contents of `episodes.csv`."""
        return [self._record(episode) for episode in self.episodes]

    def __repr__(self) -> str:
        rows = self.rows()
        places = ", ".join(
            name if setting.target is None else f"{setting.target} in {name}"
            for name, setting in self.settings.items()
        )
        width = max(len("policy"), *(len(row["policy"]) for row in rows))
        lines = [
            f"{rows[0]['task']}: {places}",
            f"rank  {'policy':<{width}}  successes  rate  {CONFIDENCE:.0%} interval  progress",
        ]
        for row in rows:
            count = f"{row['successes']}/{row['trials']}"
            interval = f"{row['ci_low']:.0%} to {row['ci_high']:.0%}"
            lines.append(
                f"{row['rank']:>4}  {row['policy']:<{width}}  {count:>9}  {row['success_rate']:>4.0%}  "
                f"{interval:>12}  {row['mean_progress']:>8.2f}"
            )
        return "\n".join(lines)

    def _summary(self, policy: str, episodes: Sequence[Episode]) -> dict[str, Any]:
        setting = self.settings[episodes[0].trial.scene]
        successes = sum(episode.success for episode in episodes)
        low, high = binomtest(successes, len(episodes)).proportion_ci(CONFIDENCE, method="wilson")
        return {
            "policy": policy,
            "task": setting.task,
            "successes": successes,
            "trials": len(episodes),
            "success_rate": round(successes / len(episodes), DECIMALS),
            "ci_low": round(float(low), DECIMALS),
            "ci_high": round(float(high), DECIMALS),
            "mean_progress": round(float(np.mean([episode.progress for episode in episodes])), DECIMALS),
            "task_version": setting.task_version,
        }

    def _record(self, episode: Episode) -> dict[str, Any]:
        trial, setting = episode.trial, self.settings[episode.trial.scene]
        return {
            "policy": trial.policy,
            "task": setting.task,
            "episode": trial.number,
            "success": int(episode.success),
            "progress": round(episode.progress, DECIMALS),
            "steps": len(episode.actions),
            "seed": trial.seed,
            "scene": trial.scene,
            "target": setting.target or "",
            "task_version": setting.task_version,
        }
