"""Build many scans, each in a process of its own, so that none can stop the others."""

import logging
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from reconstruct.config import BuildConfig
from reconstruct.core.errors import InputError
from reconstruct.runtime.atomic_output import get_scratch_folder, lock_output, open_atomic_output
from reconstruct.runtime.progress import console, log_to_console
from reconstruct.scans.options import ScanOptions
from reconstruct.scene.reader import read_manifest
from simbridge.batches.discovery import DiscoveredScans, choose_scene_folders
from simbridge.batches.outcomes import StepOutcome
from simbridge.building.build import build_with_robot, is_up_to_date
from simbridge.core.arguments import check_integer
from simbridge.parallel.pool import WorkerDiedError, WorkerPool
from simbridge.parallel.resources import BUILD_RESOURCES
from simbridge.parallel.scheduler import JobGroup, Scheduler, open_pool
from simbridge.robots.description import read_robot_description

logger = logging.getLogger(__name__)

OUT_OF_MEMORY_HINT = " That is how the system ends a process when memory runs out. Try a lower quality."


def check_batch_config(config: BuildConfig, workers: int | None, ray: bool) -> None:
    """Refuse options that would make every build of a batch fail in the same way."""
    from reconstruct.building.build import check_config

    check_integer("workers", 1 if workers is None else workers, at_least=1)
    ScanOptions(**config.scan_options)
    read_robot_description(config.robot)
    if ray and config.device in ("auto", "cuda"):  # The cluster may have GPUs that this machine lacks.
        config = replace(config, device="cpu", rasterizer="simbridge")
    check_config(config)


def _build_outdated(
    configs: Sequence[BuildConfig], workers: int | None, ray: bool, token: Path
) -> Iterator[tuple[BuildConfig, StepOutcome]]:
    """As they end. A cluster's node must see the file `token`, which is in the output folder."""
    waiting = []
    for config in configs:
        try:
            if is_up_to_date(config):
                yield config, _add_scene_metrics(config, StepOutcome(config.out.name, "up to date"))
            else:
                waiting.append(config)
        except Exception as error:
            yield config, StepOutcome.from_error(config.out.name, error)
    if not waiting:
        return
    pool, crowded_out = _open_build_pool(waiting, workers, ray, token), []
    for config, outcome in _run_builds(waiting, pool, ray or len(pool) > 1):
        if isinstance(outcome, WorkerDiedError) and outcome.code == -signal.SIGKILL and len(pool) > 1:
            crowded_out.append(config)
        else:
            yield config, _resolve_outcome(config, outcome)
    if crowded_out:
        logger.info(
            "%d builds were killed, perhaps for memory. They are tried one at a time.", len(crowded_out)
        )
        for config, outcome in _run_builds(crowded_out, _open_build_pool(crowded_out, 1, ray, token), ray):
            yield config, _resolve_outcome(config, outcome)


def _open_build_pool(
    configs: Sequence[BuildConfig], workers: int | None, ray: bool, token: Path
) -> WorkerPool[object]:
    shared = [token, *{config.scan.absolute().parent for config in configs if config.scan.exists()}]
    return open_pool(
        object,
        workers,
        BUILD_RESOURCES,
        configs[0].device,
        ray=ray,
        max_workers=len(configs),
        single_use=True,
        shared_paths=shared,
    )


def _run_builds(
    configs: Sequence[BuildConfig], pool: WorkerPool[object], side_by_side: bool
) -> Iterator[tuple[BuildConfig, Any]]:
    sent = (replace(config, scan=config.scan.absolute(), out=config.out.absolute()) for config in configs)
    jobs = zip(configs, (partial(_build_in_worker, config, side_by_side) for config in sent), strict=True)
    try:
        with closing(pool):
            yield from Scheduler(pool).run([JobGroup((), jobs)])
    finally:  # A worker that was killed has left its draft.
        for config in (config for config in configs if get_scratch_folder(config.out.resolve()).exists()):
            _remove_partial_output(config)


def _remove_partial_output(config: BuildConfig) -> None:
    with suppress(InputError, OSError), open_atomic_output(config.out, "scene"):
        pass


def _build_in_worker(config: BuildConfig, side_by_side: bool, _: object) -> StepOutcome:
    """In a worker."""
    log_to_console()
    if side_by_side:
        console.file = _PrefixedStderr(config.out.name)  # type: ignore[assignment]
    began = time.monotonic()
    try:
        build_with_robot(config)
        outcome = _add_scene_metrics(config, StepOutcome(config.out.name, "built"))
    except Exception as error:
        outcome = StepOutcome.from_error(config.out.name, error)
    return replace(outcome, seconds=round(time.monotonic() - began, 1))


def _resolve_outcome(config: BuildConfig, outcome: StepOutcome | WorkerDiedError) -> StepOutcome:
    if isinstance(outcome, StepOutcome):
        return outcome
    _remove_partial_output(config)  # Now, as the next builds may need its room.
    hint = OUT_OF_MEMORY_HINT * (outcome.code == -signal.SIGKILL)
    return StepOutcome(config.out.name, "failed", f"Its process {outcome.description}.{hint}")


def _add_scene_metrics(config: BuildConfig, outcome: StepOutcome) -> StepOutcome:
    from simbridge.evaluation.grading import grade_scene

    manifest = read_manifest(config.out)
    return replace(
        outcome,
        objects=len(manifest.objects),
        psnr_db=manifest.quality.psnr_db,
        grade=str(grade_scene(config.out, manifest).level),
        warnings=manifest.quality.warnings,
    )


class _PrefixedStderr:
    """Standard error, with a name before each line. It is no terminal, so no bars are drawn on it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def write(self, text: str) -> int:
        return sys.stderr.write("".join(f"[{self._name}] {line}" for line in text.splitlines(keepends=True)))

    def flush(self) -> None:
        sys.stderr.flush()


@contextmanager
def lock_batch_folder(out: Path, part: str = "") -> Iterator[Path]:
    """Keep other batches from the folder, or from a `part` of it. Yields a file that only this folder has."""
    with lock_output(out.resolve() / f"{part}-batch", called=out / part) as scratch:
        for stale in scratch.glob("run-*"):
            stale.unlink()
        (token := scratch / f"run-{uuid.uuid4().hex}").touch()
        try:
            yield token
        finally:
            token.unlink(missing_ok=True)


def make_build_configs(found: DiscoveredScans, like: BuildConfig) -> list[BuildConfig]:
    """Return one config for each scan. `like` has the options, and its `out` is to hold the scenes."""
    places = choose_scene_folders(found.scans, like.out)
    return [replace(like, scan=scan, out=place) for scan, place in zip(found.scans, places, strict=True)]


def build_batch(
    configs: Sequence[BuildConfig],
    passed_over: Sequence[Path],
    workers: int | None,
    ray: bool,
    token: Path,
    within: str = "",
    when_built: Callable[[BuildConfig], None] = lambda config: None,
) -> list[StepOutcome]:
    """In the order of `configs`. The scenes are in the folder `within` the output."""
    ended: dict[Path, StepOutcome] = {}
    try:
        for config, outcome in _build_outdated(configs, workers, ray, token):
            folder = None if outcome.is_bad else f"{within}{config.out.name}"
            ended[config.out] = replace(outcome, source=str(config.scan), folder=folder)
            logger.info(
                "%d of %d: %s is %s", len(ended), len(configs), outcome.name, _describe_outcome(outcome)
            )
            if outcome.status == "built":
                when_built(config)
                for warning in outcome.warnings:
                    logger.warning(warning)
    except (KeyboardInterrupt, SystemExit):
        logger.warning("Stopped after %d of %d scans. The same command goes on.", len(ended), len(configs))
        raise
    others = (
        StepOutcome(path.name, "passed over", "It holds no images.", source=str(path)) for path in passed_over
    )
    return [*(ended[config.out] for config in configs), *others]


def _describe_outcome(outcome: StepOutcome) -> str:
    return f"not built. {outcome.reason}" if outcome.is_bad else f"{outcome.status}."
