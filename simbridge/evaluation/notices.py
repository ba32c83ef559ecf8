"""What a reader of a leaderboard must know about its episodes, in sentences."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from simbridge.policies.guard import EpisodeError
from simbridge.rollout.episode import Episode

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
