"""The outcome of an evaluation: its episodes, and the leaderboards that follow from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from simbridge.core.proportions import CONFIDENCE_LEVEL, clopper_pearson_interval
from simbridge.evaluation.comparisons import Comparison, compare_policies
from simbridge.evaluation.grading import Grade, describe_grades, find_worst_level
from simbridge.policies.guard import EpisodeError
from simbridge.rollout.env_spec import EnvSpec
from simbridge.rollout.episode import INITIAL_STATE_COLUMNS, Episode, SceneTask
from simbridge.rollout.failures import ALL_FAILURES

MAX_REASONS_PER_POLICY = 3  # For each policy.

# A policy may need more time if this share of its episodes ends at the horizon while making progress.
MIN_PROGRESSING_SHARE = 0.25


def summarize_errors(errors: Iterable[tuple[str, EpisodeError]]) -> list[str]:
    """Return each policy's commonest errors, from pairs of a policy's name and an error."""
    counts: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for policy, error in errors:
        counts[policy][error.kind, error.reason] += 1
    return [
        f"{policy}, {_format_episode_count(count)} ({kind}): {reason}"
        for policy, own in counts.items()
        for (kind, reason), count in own.most_common(MAX_REASONS_PER_POLICY)
    ]


def explain_scores(episodes: Sequence[Episode]) -> Iterator[str]:
    """Yield the causes of low scores that are not a lack of skill: units, the horizon, and shortcuts."""
    groups = defaultdict(list)
    for episode in episodes:
        if episode.is_counted:
            groups[episode.trial.policy, episode.trial.task].append(episode)
    for (policy, task), own in groups.items():
        subject, total = f"{policy} on {task}", _format_episode_count(len(own))
        if excesses := [episode.excess for episode in own if episode.excess]:
            share = f"{len(excesses)} of {total}"
            yield f"{subject} gives actions far outside their bounds in {share}: {excesses[0]}"
        slow = [episode for episode in own if episode.still_progressing and not episode.excess]
        if len(slow) >= MIN_PROGRESSING_SHARE * len(own):
            yield (
                f"{subject} was still making progress when {len(slow)} of {total} timed out at "
                f"{slow[0].start['seconds']:g} s. If your real trials allow longer, raise --horizon."
            )
        if shortcuts := [episode.shortcut for episode in own if episode.shortcut]:
            yield f"{subject} takes a shortcut in {len(shortcuts)} of {total}: {shortcuts[0].rstrip('.')}."


def _format_episode_count(count: int) -> str:
    return "1 episode" if count == 1 else f"{count} episodes"


DECIMALS = 4
ALL_TASKS = "all tasks"


@dataclass(frozen=True)
class Leaderboard:
    """One task over all scenes, or all tasks together. The best policy comes first."""

    task: str
    title: str
    rows: list[dict[str, Any]]
    comparisons: list[Comparison]
    grades: Mapping[str, Grade]  # Of its scenes, by name.

    @property
    def grade(self) -> str:
        """That of its worst scene."""
        return find_worst_level(self.grades)

    def describe_grades(self) -> str:
        return describe_grades(self.grades)

    def describe_ties(self) -> list[str]:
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

    settings: Mapping[SceneTask, EnvSpec]
    episodes: Sequence[Episode]
    grades: Mapping[str, Grade] = field(default_factory=dict)  # By the scene's name.

    def rows(self) -> list[dict[str, Any]]:
        """A row for each task and policy over all scenes, the best first: the contents of `results.csv`."""
        return [dict(row) for board in self.boards(overall=False) for row in board.rows]

    def episode_rows(self) -> list[dict[str, Any]]:
        """A row for each episode: the contents of `episodes.csv`."""
        return [self._record(episode) for episode in self.episodes]

    def comparison_rows(self) -> list[dict[str, Any]]:
        """A row for each task and pair of policies: the contents of `comparisons.csv`."""
        return [
            {"task": board.task} | asdict(pair) | {"tied": int(pair.tied), "scene_grade": board.grade}
            for board in self.boards()
            for pair in board.comparisons
        ]

    def boards(self, overall: bool = True) -> list[Leaderboard]:
        return [board for board in self._boards if overall or board.task != ALL_TASKS]

    @cached_property
    def _boards(self) -> list[Leaderboard]:
        by_task = defaultdict(list)
        for episode in self.episodes:
            by_task[episode.trial.task].append(episode)
        if len(by_task) > 1:
            by_task[ALL_TASKS] = list(self.episodes)
        return [self._board(task, episodes) for task, episodes in by_task.items()]

    def errors(self) -> list[str]:
        """Each policy's commonest errors, in words."""
        return summarize_errors((e.trial.policy, e.error) for e in self.episodes if e.error)

    def faults(self) -> list[str]:
        """The infrastructure faults for which episodes are left out, in words."""
        return summarize_errors((e.trial.policy, e.fault) for e in self.episodes if e.fault)

    def notices(self) -> list[tuple[str, str, list[str]]]:
        """What belongs beside the leaderboards: each kind's name, its heading and its sentences."""
        kinds = [
            ("errors", "Errors of the policies, which count as failures", self.errors()),
            ("faults", "Episodes left out for faults of the infrastructure", self.faults()),
            ("causes", "What may explain a score", list(explain_scores(self.episodes))),
        ]
        return [kind for kind in kinds if kind[2]]

    def list_broken_policies(self) -> list[str]:
        """The policies that played no episode to its end."""
        working = {episode.trial.policy for episode in self.episodes if episode.is_complete}
        return list(dict.fromkeys(e.trial.policy for e in self.episodes if e.trial.policy not in working))

    def __repr__(self) -> str:
        parts = ["\n".join(_format_leaderboard(board)) for board in self.boards()]
        parts += ["\n".join([f"{heading}:", *sentences]) for _, heading, sentences in self.notices()]
        return "\n\n".join(parts)

    def _board(self, task: str, episodes: Sequence[Episode]) -> Leaderboard:
        settings = {place.scene: self.settings[place] for place in self.settings if place.task == task}
        places = [name if s.target is None else f"{s.target} in {name}" for name, s in settings.items()]
        version = next((setting.task_version for setting in settings.values()), None)
        by_policy = defaultdict(list)
        for episode in episodes:
            by_policy[episode.trial.policy].append(episode)
        scenes = {episode.trial.scene for episode in episodes}
        grades = {name: found for name, found in self.grades.items() if name in scenes}
        about = {
            "target": _join_unique(setting.target for setting in settings.values()),
            "destination": _join_unique(setting.destination for setting in settings.values()),
            "scenes": _join_unique(settings),
            "seconds": next((setting.horizon for setting in settings.values()), None),
            "scene_grade": find_worst_level(grades),
        }
        rows: list[dict[str, Any]] = [
            {"policy": name, "task": task} | _summarize_episodes(own, version) | about
            for name, own in by_policy.items()
        ]
        rows.sort(key=_compute_success_rate, reverse=True)
        pairs = compare_policies(
            {
                row["policy"]: {
                    (episode.trial.scene_task, episode.trial.number): episode.success
                    for episode in by_policy[row["policy"]]
                    if episode.is_counted
                }
                for row in rows
                if row["trials"]
            }
        )
        rates = [_compute_success_rate(row) for row in rows]
        for row in rows:
            row |= {"rank": rates.index(_compute_success_rate(row)) + 1} | _find_rank_range(row, pairs)
        return Leaderboard(task, f"{task}: {', '.join(places)}" if places else task, rows, pairs, grades)

    def _record(self, episode: Episode) -> dict[str, Any]:
        trial, setting = episode.trial, self.settings[episode.trial.scene_task]
        return {
            "policy": trial.policy,
            "task": trial.task,
            "episode": trial.number,
            "success": int(episode.success) if episode.is_counted else None,
            "progress": round(episode.progress, DECIMALS) if episode.is_counted else None,
            "steps": len(episode.actions),
            "seed": trial.seed,
            "scene": trial.scene,
            "target": setting.target or "",
            "task_version": setting.task_version,
            "failure": episode.failure,
            "policy_error": episode.error.kind if episode.error else "",
            "reason": episode.reason,
            "left_out": episode.fault.kind if episode.fault else "",
            "still_progressing": int(episode.still_progressing),
            "scene_grade": self.grades[trial.scene].level if trial.scene in self.grades else "",
            "destination": setting.destination or "",
            **{column: episode.start.get(column, "") for column in INITIAL_STATE_COLUMNS},
        }


def format_rank_range(row: Mapping[str, Any]) -> str:
    best, worst = row["best_rank"], row["worst_rank"]
    return "-" if best is None else str(best) if best == worst else f"{best}-{worst}"


def _join_unique(names: Iterable[str | None]) -> str:
    return "; ".join(dict.fromkeys(filter(None, names)))


def _compute_success_rate(row: Mapping[str, Any]) -> float:
    """The unrounded success rate. A policy with no trials comes last."""
    return float(row["successes"] / row["trials"]) if row["trials"] else -1.0


def _summarize_episodes(episodes: Sequence[Episode], task_version: int | None) -> dict[str, Any]:
    played = [episode for episode in episodes if episode.is_counted]
    successes, failures = sum(e.success for e in played), Counter(e.failure for e in played)
    shares: dict[str, Any] = dict.fromkeys(("success_rate", "ci_low", "ci_high", "mean_progress"))
    if played:
        progress = float(np.mean([episode.progress for episode in played]))
        values = (successes / len(played), *clopper_pearson_interval(successes, len(played)), progress)
        shares = {name: round(value, DECIMALS) for name, value in zip(shares, values, strict=True)}
    counts = {"successes": successes, "trials": len(played), **shares, "task_version": task_version}
    counts |= dict.fromkeys(("rank", "best_rank", "worst_rank", "tied_with"))
    counts |= {name: failures[name] for name in ALL_FAILURES}
    errors = sum(episode.error is not None for episode in played)
    return counts | {"policy_errors": errors, "left_out": len(episodes) - len(played)}


def list_failures(row: Mapping[str, Any]) -> list[str]:
    """Return a leaderboard row's count of each kind of failure, and of the episodes left out, in words."""
    names = {name: name.replace("_", " ") for name in (*ALL_FAILURES, "policy_errors", "left_out")}
    if row["policy_errors"] == 1:
        names["policy_errors"] = "policy error"
    return [f"{row[name]} {words}" for name, words in names.items() if row[name]]


def _find_rank_range(row: Mapping[str, Any], pairs: Sequence[Comparison]) -> dict[str, Any]:
    """The ranks that the tests leave open."""
    if not row["trials"]:
        return {}
    own = [pair for pair in pairs if row["policy"] in (pair.leader, pair.other)]
    tied = [pair.other if pair.leader == row["policy"] else pair.leader for pair in own if pair.tied]
    best = 1 + sum(pair.other == row["policy"] and not pair.tied for pair in own)
    return {"best_rank": best, "worst_rank": best + len(tied), "tied_with": "; ".join(tied)}


def _format_leaderboard(board: Leaderboard) -> list[str]:
    width = max(len("policy"), *(len(row["policy"]) for row in board.rows))
    heading = (
        f" rank  {'policy':<{width}}  successes  rate  {CONFIDENCE_LEVEL:.0%} interval  progress  failures"
    )
    lines = [board.title, *filter(None, [board.describe_grades()]), heading]
    for row in board.rows:
        count, figures = f"{row['successes']}/{row['trials']}", f"{'-':>4}  {'-':>12}  {'-':>8}"
        if row["trials"]:
            interval = f"{row['ci_low']:.0%} to {row['ci_high']:.0%}"
            figures = f"{row['success_rate']:>4.0%}  {interval:>12}  {row['mean_progress']:>8.2f}"
        how = ", ".join(list_failures(row))
        lines.append(
            f"{format_rank_range(row):>5}  {row['policy']:<{width}}  {count:>9}  {figures}  {how}".rstrip()
        )
    return lines + board.describe_ties()
