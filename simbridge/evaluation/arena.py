"""Play trials in any scenes and tasks, whatever the policies do, and keep what has been played."""

import logging
import signal
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path

from reconstruct.digests import digest_of
from reconstruct.errors import InputError
from reconstruct.progress import track
from simbridge.environment import SceneEnv
from simbridge.evaluation.episodes import Episode, Place, Trial, play, unplayed
from simbridge.evaluation.journal import Journal
from simbridge.evaluation.settings import Setting
from simbridge.evaluation.troupe import Job, Refused, Troupe, stop
from simbridge.policies.driver import Driver
from simbridge.policies.guard import Guard, PolicyError
from simbridge.policies.loading import PolicyLike
from simbridge.policies.stamps import stamp_of
from simbridge.workers.processes import WorkerDiedError

logger = logging.getLogger(__name__)

LONGEST_TIMEOUT = 1e6
# These errors take a while each, so a policy that has had so many in a row is given up.
SLOW_ERRORS, MOST_IN_A_ROW = ("hung", "disconnected"), 5


class Arena:
    """One troupe serves all places, so a worker loads each policy only once."""

    def __init__(
        self,
        openers: Mapping[Place, partial[SceneEnv]],
        sources: Mapping[str, PolicyLike],
        workers: int | None,
        timeout: float,
        isolate: bool,
        journal: str | PathLike[str] | None,
        *,
        ray: bool = False,
        most: int | None = None,
        refused: Refused = stop,
    ) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout <= LONGEST_TIMEOUT:
            raise InputError(
                f"timeout is {timeout!r:.60}. Give seconds, above 0 and up to {LONGEST_TIMEOUT:,.0f}."
            )
        self._troupe = troupe = Troupe(sources, workers, isolate=isolate, ray=ray, most=most, refused=refused)
        self.drivers, self._guard = troupe.drivers, Guard(timeout, troupe.apart)
        try:
            self.settings = _prepare(openers, self.drivers, refused)
            self._venues = {place: troupe.venue(setting) for place, setting in self.settings.items()}
            stamps = {name: stamp_of(sources[name]) for name in self.drivers}
            self._journal = Journal(
                None if journal is None else Path(journal).expanduser(), self.settings, stamps
            )
        except BaseException:
            troupe.close()
            raise
        self._in_a_row: Counter[str] = Counter()
        self._given_up: set[str] = set()
        self.played = 0  # Episodes that were not in the journal.
        self._warned: set[tuple[str, str]] = set()

    def play(self, trials: Sequence[Trial]) -> list[Episode]:
        """In the order of the trials."""
        ended = {trial: episode for trial in trials if (episode := self._journal.find(trial))}
        if ended:
            logger.info("Going on from %d of %d episodes that were played before.", len(ended), len(trials))
        waiting = [trial for trial in dict.fromkeys(trials) if trial not in ended]
        for episode in track(self._played(waiting), "Running episodes", len(waiting)):
            self._journal.add(episode)
            self.played += 1
            ended[episode.trial] = episode
        return [ended[trial] for trial in trials]

    def digest(self, trials: Sequence[Trial]) -> str:
        """Changes with anything that the trials' episodes depend on."""
        return digest_of([self._journal.key(trial) for trial in trials])

    def close(self) -> None:
        self._troupe.close()

    def _played(self, trials: Sequence[Trial]) -> Iterator[Episode]:
        by_venue, skipped = defaultdict(list), []
        for trial in trials:
            by_venue[self._venues[trial.place]].append(trial)

        def jobs(own: Sequence[Trial]) -> Iterator[Job]:
            for trial in own:
                if trial.policy in self._given_up:
                    skipped.append(trial)
                else:
                    yield trial, trial.policy, partial(play, trial, guard=self._guard)

        for trial, outcome in self._troupe.play({venue: jobs(own) for venue, own in by_venue.items()}):
            if isinstance(outcome, WorkerDiedError):
                crash = PolicyError("crashed", f"Its process {outcome.how}.")
                outcome = self._guard.overdue() if outcome.code == -signal.SIGALRM else crash
            episode = unplayed(trial, outcome) if isinstance(outcome, PolicyError) else outcome
            self._note(episode)
            yield episode
        reason = f"It hung or was out of reach in {MOST_IN_A_ROW} episodes in a row."
        yield from (unplayed(trial, PolicyError("skipped", reason)) for trial in skipped)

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
    openers: Mapping[Place, partial[SceneEnv]], drivers: dict[str, Driver], refused: Refused
) -> dict[Place, Setting]:
    """Settle the robots and the targets, and meet every refusal before any episode is run.

    All policies must meet the same starts. One that suits no place is taken out of `drivers`, and then so is
    each place that does not suit them all.
    """
    settings, unsuited = {}, defaultdict[str, dict[Place, InputError]](dict)
    for place, opener in openers.items():
        try:
            env = opener()
        except InputError as error:
            refused(f"{place.task} in {place.scene}", error)
            continue
        with closing(env):
            settings[place] = Setting.of(env)
            for name, driver in drivers.items():
                try:
                    driver.check(env)
                except InputError as error:
                    unsuited[name][place] = error
    for name in [name for name, errors in unsuited.items() if len(errors) == len(settings)]:
        refused(f"policy {name}", next(iter(unsuited.pop(name).values())))
        drivers.pop(name).close()
    for place, reason in {place: e for errors in unsuited.values() for place, e in errors.items()}.items():
        refused(f"{place.task} in {place.scene}", reason)
        del settings[place]
    return settings
