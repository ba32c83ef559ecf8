"""The outcome of an evaluation: its episodes, and the leaderboards that follow from them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from simbridge.evaluation.comparisons import Comparison, compare
from simbridge.evaluation.episodes import Episode, Place
from simbridge.evaluation.failures import FAILURES
from simbridge.evaluation.settings import Setting
from simbridge.proportions import CONFIDENCE, exact_interval

DECIMALS = 4
ALL_TASKS = "all tasks"
SHOWN_REASONS = 3  # For each policy.


@dataclass(frozen=True)
class Board:
    """One task over all scenes, or all tasks together. The best policy comes first."""

    task: str
    title: str
    rows: list[dict[str, Any]]
    comparisons: list[Comparison]

    def close_calls(self) -> list[str]:
        """A sentence for each two neighbours that are tied."""
        order = [row["policy"] for row in self.rows]
        return [
            f"{pair.leader} and {pair.other} are tied (corrected p = {pair.p_corrected:.2f}). "
            + (
                f"About {pair.episodes_to_split:,} episodes of each would split them."
                if pair.episodes_to_split
                else "They show no difference to go by."
            )
            for pair in self.comparisons
            if pair.tied and pair.starts and abs(order.index(pair.leader) - order.index(pair.other)) == 1
        ]


@dataclass(frozen=True, repr=False)
class Results:
    """Printed, it is the leaderboard of each task."""

    settings: Mapping[Place, Setting]
    episodes: Sequence[Episode]

    def rows(self) -> list[dict[str, Any]]:
        """A row for each task and policy over all scenes, the best first: the contents of `results.csv`."""
        return [dict(row) for board in self.boards(overall=False) for row in board.rows]

    def episode_rows(self) -> list[dict[str, Any]]:
        """A row for each episode: the contents of `episodes.csv`."""
        return [self._record(episode) for episode in self.episodes]

    def comparison_rows(self) -> list[dict[str, Any]]:
        """A row for each task and pair of policies: the contents of `comparisons.csv`."""
        return [
            {"task": board.task} | asdict(pair) | {"tied": int(pair.tied)}
            for board in self.boards()
            for pair in board.comparisons
        ]

    def boards(self, overall: bool = True) -> list[Board]:
        return [board for board in self._boards if overall or board.task != ALL_TASKS]

    @cached_property
    def _boards(self) -> list[Board]:
        by_task = defaultdict(list)
        for episode in self.episodes:
            by_task[episode.trial.task].append(episode)
        if len(by_task) > 1:
            by_task[ALL_TASKS] = list(self.episodes)
        return [self._board(task, episodes) for task, episodes in by_task.items()]

    def errors(self) -> list[str]:
        """Each policy's commonest errors, in words."""
        counts: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        for episode in self.episodes:
            if episode.error:
                counts[episode.trial.policy][episode.error.kind, episode.error.reason] += 1
        return [
            f"{policy}, {count} episode{'s' * (count > 1)} ({kind}): {reason}"
            for policy, own in counts.items()
            for (kind, reason), count in own.most_common(SHOWN_REASONS)
        ]

    def __repr__(self) -> str:
        parts = ["\n".join(_printed(board)) for board in self.boards()]
        if errors := self.errors():
            parts.append("\n".join(["Errors of the policies, which are not counted as trials:", *errors]))
        return "\n\n".join(parts)

    def _board(self, task: str, episodes: Sequence[Episode]) -> Board:
        settings = {place.scene: self.settings[place] for place in self.settings if place.task == task}
        places = [name if s.target is None else f"{s.target} in {name}" for name, s in settings.items()]
        version = next((setting.task_version for setting in settings.values()), None)
        by_policy = defaultdict(list)
        for episode in episodes:
            by_policy[episode.trial.policy].append(episode)
        rows: list[dict[str, Any]] = [
            {"policy": name, "task": task} | _summary(own, version) for name, own in by_policy.items()
        ]
        rows.sort(key=lambda row: (-row["successes"], not row["trials"]))
        pairs = compare(
            {
                row["policy"]: {
                    (episode.trial.place, episode.trial.number): episode.success
                    for episode in by_policy[row["policy"]]
                    if not episode.error
                }
                for row in rows
                if row["trials"]
            }
        )
        counts = [row["successes"] for row in rows]
        for row in rows:
            row |= {"rank": counts.index(row["successes"]) + 1} | _standing(row, pairs)
        return Board(task, f"{task}: {', '.join(places)}" if places else task, rows, pairs)

    def _record(self, episode: Episode) -> dict[str, Any]:
        trial, setting = episode.trial, self.settings[episode.trial.place]
        return {
            "policy": trial.policy,
            "task": trial.task,
            "episode": trial.number,
            "success": int(episode.success),
            "progress": round(episode.progress, DECIMALS),
            "steps": len(episode.actions),
            "seed": trial.seed,
            "scene": trial.scene,
            "target": setting.target or "",
            "task_version": setting.task_version,
            "failure": episode.failure,
            "policy_error": episode.error.kind if episode.error else "",
            "reason": episode.error.reason if episode.error else "",
        }


def rank_range(row: Mapping[str, Any]) -> str:
    best, worst = row["best_rank"], row["worst_rank"]
    return "-" if best is None else str(best) if best == worst else f"{best}-{worst}"


def _summary(episodes: Sequence[Episode], task_version: int | None) -> dict[str, Any]:
    played = [episode for episode in episodes if not episode.error]
    successes, failures = sum(e.success for e in played), Counter(e.failure for e in played)
    shares: dict[str, Any] = dict.fromkeys(("success_rate", "ci_low", "ci_high", "mean_progress"))
    if played:
        progress = float(np.mean([episode.progress for episode in played]))
        values = (successes / len(played), *exact_interval(successes, len(played)), progress)
        shares = {name: round(value, DECIMALS) for name, value in zip(shares, values, strict=True)}
    counts = {"successes": successes, "trials": len(played), **shares, "task_version": task_version}
    counts |= dict.fromkeys(("rank", "best_rank", "worst_rank", "tied_with"))
    return (
        counts | {name: failures[name] for name in FAILURES} | {"policy_errors": len(episodes) - len(played)}
    )


def _standing(row: Mapping[str, Any], pairs: Sequence[Comparison]) -> dict[str, Any]:
    """The ranks that the tests leave open."""
    if not row["trials"]:
        return {}
    own = [pair for pair in pairs if row["policy"] in (pair.leader, pair.other)]
    tied = [pair.other if pair.leader == row["policy"] else pair.leader for pair in own if pair.tied]
    best = 1 + sum(pair.other == row["policy"] and not pair.tied for pair in own)
    return {"best_rank": best, "worst_rank": best + len(tied), "tied_with": "; ".join(tied)}


def _printed(board: Board) -> list[str]:
    width = max(len("policy"), *(len(row["policy"]) for row in board.rows))
    heading = f" rank  {'policy':<{width}}  successes  rate  {CONFIDENCE:.0%} interval  progress  failures"
    lines = [board.title, heading]
    for row in board.rows:
        count, figures = f"{row['successes']}/{row['trials']}", f"{'-':>4}  {'-':>12}  {'-':>8}"
        if row["trials"]:
            interval = f"{row['ci_low']:.0%} to {row['ci_high']:.0%}"
            figures = f"{row['success_rate']:>4.0%}  {interval:>12}  {row['mean_progress']:>8.2f}"
        how = ", ".join(f"{row[name]} {name.replace('_', ' ')}" for name in FAILURES if row[name])
        how += f" (errors: {row['policy_errors']})" * bool(row["policy_errors"])
        lines.append(
            f"{rank_range(row):>5}  {row['policy']:<{width}}  {count:>9}  {figures}  {how.strip()}".rstrip()
        )
    return lines + board.close_calls()
