"""Play trials in any scenes and tasks, whatever the policies do, and keep what has been played."""

import logging
import signal
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

from reconstruct.core.errors import InputError
from reconstruct.runtime.hashing import digest_of
from reconstruct.runtime.progress import report_if_slow, track
from simbridge.envs.env import SceneEnv
from simbridge.evaluation.journal import Journal
from simbridge.parallel.worker_process import WorkerDiedError
from simbridge.policies.guard import EpisodeError, Guard, InfrastructureError, PolicyError
from simbridge.policies.names import PolicyLike
from simbridge.policies.runner import PolicyRunner
from simbridge.rollout.episode import Episode, Place, Trial, play, unplayed
from simbridge.rollout.pool import Job, Refused, RolloutPool, stop
from simbridge.rollout.scene_snapshot import SceneSnapshot
from simbridge.rollout.settings import Setting
from simbridge.scene import Scene, load_scene

logger = logging.getLogger(__name__)

LONGEST_TIMEOUT = 1e6
MAX_ATTEMPTS = 3  # At an episode that an infrastructure fault ends.
# A policy that cannot be reached or loaded so many times in a row is given up, since each attempt is slow.
ABSENCES, MAX_ABSENCES_IN_A_ROW = ("unreachable", "not_loaded"), 5


class Evaluator:
    """One troupe serves all places, so a worker loads each policy only once.

    Each of the `openers` has its scene as its first argument. It is opened on a snapshot of that scene, which
    lasts until `close`, so that an edit or a rebuild meanwhile changes nothing.
    """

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
        assume_unchanged: bool = False,
    ) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout <= LONGEST_TIMEOUT:
            raise InputError(
                f"timeout is {timeout!r:.60}. Give seconds, above 0 and up to {LONGEST_TIMEOUT:,.0f}."
            )
        with ExitStack() as stack:
            scenes = {place.scene: opener.args[0] for place, opener in openers.items()}
            with report_if_slow("Copying scenes") as activity:
                self._snapshots = {
                    name: stack.enter_context(SceneSnapshot(scenes[name]))
                    for name in activity.count(scenes, len(scenes))
                }
            on_cpu = not ray and all(isinstance(s, Scene) and s.device.type == "cpu" for s in scenes.values())
            device = "cpu" if on_cpu else "auto"
            troupe = RolloutPool(
                sources, workers, isolate=isolate, ray=ray, most=most, refused=refused, device=device
            )
            self._workers = stack.enter_context(ExitStack())
            self._troupe = self._workers.enter_context(closing(troupe))
            self.drivers, self._guard = troupe.drivers, Guard(timeout, troupe.apart)
            with report_if_slow("Preparing scenes and tasks") as activity:
                pinned = {place: partial(self._open, place, opener, ray) for place, opener in openers.items()}
                self.settings = _prepare(activity.count(pinned.items(), len(pinned)), self.drivers, refused)
                self._venues = {place: troupe.venue(setting) for place, setting in self.settings.items()}
            stamps = {name: driver.stamp for name, driver in self.drivers.items()}
            path = None if journal is None else Path(journal).expanduser()
            with report_if_slow("Reading the episodes that were kept"):
                self._journal = Journal(path, self.settings, stamps, timeout, assume_unchanged)
            self._resources = stack.pop_all()
        self._in_a_row: Counter[str] = Counter()
        self._given_up: set[str] = set()
        self.played = 0  # Episodes that were not in the journal.
        self._warned: set[tuple[str, str]] = set()

    def play(self, trials: Sequence[Trial]) -> list[Episode]:
        """In the order of the trials."""
        with report_if_slow("Looking up kept episodes") as activity:
            found = ((trial, self._journal.find(trial)) for trial in activity.count(trials, len(trials)))
            ended = {trial: episode for trial, episode in found if episode}
            waiting = [trial for trial in dict.fromkeys(trials) if trial not in ended]
            unverified = Counter(trial.policy for trial in waiting if self._journal.holds_unverified(trial))
        if ended:
            logger.info("Going on from %d of %d episodes that were played before.", len(ended), len(trials))
        for policy, count in unverified.items():
            logger.warning(
                "%d kept episodes of %r are played again, because its weights or its task may have changed. "
                "If neither has, --assume-unchanged reuses them.",
                count,
                policy,
            )
        for episode in track(self._play_with_retries(waiting), "Running episodes", len(waiting)):
            self._journal.add(episode)
            self.played += 1
            ended[episode.trial] = episode
        return [ended[trial] for trial in trials]

    def digest(self, trials: Sequence[Trial]) -> str:
        """Changes with anything that the trials' episodes depend on."""
        return digest_of([self._journal.key(trial) for trial in trials])

    def stop_workers(self) -> None:
        """Free the workers and the policies, but keep the scenes' snapshots."""
        self._workers.close()

    def close(self) -> None:
        self._resources.close()

    def unpin_settings(self) -> dict[Place, Setting]:
        """Return the settings with the user's scene folders, for use after `close`."""
        folders = {place: self._snapshots[place.scene].original for place in self.settings}
        return {
            place: replace(setting, config=replace(setting.config, folder=folders[place]))
            for place, setting in self.settings.items()
        }

    def _open(self, place: Place, opener: partial[SceneEnv], ray: bool) -> SceneEnv:
        snapshot = self._snapshots[place.scene]
        try:
            scene = snapshot.scene
            if ray and not isinstance(scene, Scene):  # This machine plays nothing, and may have no GPU.
                scene = load_scene(scene, "cpu")
            return opener.func(scene, *opener.args[1:], **opener.keywords)
        except InputError as error:
            snapshot.with_original_path(error)
            raise

    def _play_with_retries(self, trials: Sequence[Trial]) -> Iterator[Episode]:
        """Yield each trial's episode once. One that a fault has ended is played again after the others."""
        faults = defaultdict[Trial, list[InfrastructureError]](list)
        while trials:
            again = []
            for episode in self._played(trials):
                if episode.fault is None:
                    yield episode
                    continue
                earlier = faults[episode.trial]
                earlier.append(episode.fault)
                if episode.fault.kind == "skipped":
                    yield episode.end_with(earlier[0])
                elif len(earlier) < MAX_ATTEMPTS:
                    again.append(episode.trial)
                elif all(fault.kind == "disconnected" for fault in earlier):
                    # Its server can be reached each time, and this very episode takes it down.
                    reason = f"It broke off in each of {MAX_ATTEMPTS} attempts. {episode.fault}"
                    yield episode.end_with(PolicyError("crashed", reason))
                else:
                    yield episode
            trials = again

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
                outcome = self._explain_death(outcome)
            episode = unplayed(trial, outcome) if isinstance(outcome, EpisodeError) else outcome
            self._note(episode)
            yield episode
        reason = f"It could not be reached or loaded {MAX_ABSENCES_IN_A_ROW} times in a row."
        yield from (unplayed(trial, InfrastructureError("skipped", reason)) for trial in skipped)

    def _explain_death(self, death: WorkerDiedError) -> EpisodeError:
        """A worker that was killed from outside has been replaced already, and this episode played again."""
        if death.code is None:
            return InfrastructureError("node_lost", f"Its process {death.how}.")
        if death.code == -signal.SIGALRM:
            return self._guard.overdue()
        return PolicyError("crashed", f"Its process {death.how}.")

    def _note(self, episode: Episode) -> None:
        policy, error = episode.trial.policy, episode.error or episode.fault
        self._in_a_row[policy] = self._in_a_row[policy] + 1 if error and error.kind in ABSENCES else 0
        if self._in_a_row[policy] >= MAX_ABSENCES_IN_A_ROW:
            self._given_up.add(policy)
        if error and (policy, error.kind) not in self._warned:
            self._warned.add((policy, error.kind))
            verb = "fails" if episode.error else "cannot play"
            logger.warning(
                "Policy %r %s episode %d (%s): %s", policy, verb, episode.trial.number, error.kind, error
            )


def _prepare(
    openers: Iterable[tuple[Place, partial[SceneEnv]]], drivers: dict[str, PolicyRunner], refused: Refused
) -> dict[Place, Setting]:
    """Settle the robots and the targets, and meet every refusal before any episode is run.

    All policies must meet the same starts. One that suits no place is taken out of `drivers`, and then so is
    each place that does not suit them all.
    """
    settings, unsuited = {}, defaultdict[str, dict[Place, InputError]](dict)
    for place, opener in openers:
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
