"""Play trials in any scenes and tasks, whatever the policies do, and keep what has been played."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from reconstruct.errors import InputError
from reconstruct.progress import track
from simbridge.environment import SceneEnv
from simbridge.evaluation.episodes import Episode, Place, Trial, play, unplayed
from simbridge.evaluation.journal import Journal
from simbridge.evaluation.players import Troupe
from simbridge.evaluation.settings import Setting
from simbridge.policies.driver import Driver
from simbridge.policies.guard import Guard, PolicyError
from simbridge.policies.loading import PolicyLike, stamp_of
from simbridge.vector.environment import SceneVectorEnv
from simbridge.vector.processes import WorkerDiedError

logger = logging.getLogger(__name__)

LONGEST_TIMEOUT = 1e6
# These errors take a while each, so a policy that has had so many in a row is given up.
SLOW_ERRORS, MOST_IN_A_ROW = ("hung", "disconnected"), 5


class Arena:
    """One crew serves all places, so a worker loads each policy only once."""

    def __init__(
        self,
        openers: Mapping[Place, partial[SceneEnv]],
        sources: Mapping[str, PolicyLike],
        workers: int,
        timeout: float,
        isolate: bool,
        journal: str | PathLike[str] | None,
    ) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout <= LONGEST_TIMEOUT:
            raise InputError(
                f"timeout is {timeout!r:.60}. Give seconds, above 0 and up to {LONGEST_TIMEOUT:,.0f}."
            )
        self._troupe = troupe = Troupe(sources, workers, isolate=isolate)
        self.drivers, self._guard = troupe.drivers, Guard(timeout, troupe.apart)
        try:
            self.settings, self._first = _prepare(openers, troupe.drivers)
            stamps = {name: stamp_of(source) for name, source in sources.items()}
            self._journal = Journal(
                None if journal is None else Path(journal).expanduser(), self.settings, stamps
            )
        except BaseException:
            troupe.close()
            raise
        self._in_a_row: Counter[str] = Counter()
        self._given_up: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def play(self, trials: Sequence[Trial]) -> list[Episode]:
        """In the order of the trials."""
        ended = {trial: episode for trial in trials if (episode := self._journal.find(trial))}
        if ended:
            logger.info("Going on from %d of %d episodes that were played before.", len(ended), len(trials))
        waiting = [trial for trial in dict.fromkeys(trials) if trial not in ended]
        for episode in track(self._played(waiting), "Running episodes", len(waiting)):
            self._journal.add(episode)
            ended[episode.trial] = episode
        return [ended[trial] for trial in trials]

    def close(self) -> None:
        self._troupe.close()

    def _played(self, trials: Sequence[Trial]) -> Iterator[Episode]:
        for place, setting in self.settings.items():
            if own := [trial for trial in trials if trial.place == place]:
                first = self._first.pop(place, None)
                yield from self._play_in(first or setting.open(), own)

    def _play_in(self, env: SceneEnv, trials: Sequence[Trial]) -> Iterator[Episode]:
        troupe, begun, skipped = self._troupe, [], []

        def jobs() -> Iterator[Any]:
            for trial in trials:
                if trial.policy in self._given_up:
                    skipped.append(trial)
                else:
                    begun.append(trial)
                    yield troupe.job(trial.policy, partial(play, trial, guard=self._guard))

        troupe.deliver()
        envs = SceneVectorEnv(env, len(troupe.crew), troupe.crew, owns_crew=False)
        for index, outcome in envs.run(jobs(), survive=True):
            episode = (
                self._of_death(begun[index], outcome) if isinstance(outcome, WorkerDiedError) else outcome
            )
            self._note(episode)
            yield episode
        reason = f"It hung or was out of reach in {MOST_IN_A_ROW} episodes in a row."
        yield from (unplayed(trial, PolicyError("skipped", reason)) for trial in skipped)

    def _of_death(self, trial: Trial, death: WorkerDiedError) -> Episode:
        crash = PolicyError("crashed", f"Its process {death.how}.")
        return unplayed(trial, self._guard.overdue() if death.by_alarm else crash)

    def _note(self, episode: Episode) -> None:
        policy, error = episode.trial.policy, episode.error
        self._in_a_row[policy] = self._in_a_row[policy] + 1 if error and error.kind in SLOW_ERRORS else 0
        if self._in_a_row[policy] >= MOST_IN_A_ROW:
            self._given_up.add(policy)
        if error and (policy, error.kind) not in self._warned:
            self._warned.add((policy, error.kind))
            logger.warning(
                "Policy %r loses episode %d (%s): %s", policy, episode.trial.number, error.kind, error
            )


def _prepare(
    openers: Mapping[Place, partial[SceneEnv]], drivers: Mapping[str, Driver]
) -> tuple[dict[Place, Setting], dict[Place, SceneEnv]]:
    """Settle the robots and the targets, and meet every refusal before any episode is run.

    The first environment comes too, closed, which spares reading its scene again.
    """
    settings, first = {}, dict[Place, SceneEnv]()
    for place, opener in openers.items():
        with closing(opener()) as env:
            for driver in drivers.values():
                driver.check(env)
            settings[place], first = Setting.of(env), first or {place: env}
    return settings, first
