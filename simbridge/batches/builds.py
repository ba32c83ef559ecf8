"""Build many scans, each in its own process, so that one failure does not stop the others."""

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
from simbridge.batches.discovery import choose_scene_folders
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


@contextmanager
def lock_batch_folder(out: Path, part: str = "") -> Iterator[Path]:
    """Lock `out`, or its subfolder `part`, against other batches, and yield a uniquely named token file.

    The token tests whether a Ray node has access to the same folder.
    """
    with lock_output(out.resolve() / f"{part}-batch", called=out / part) as scratch:
        for stale in scratch.glob("run-*"):
            stale.unlink()
        token = scratch / f"run-{uuid.uuid4().hex}"
        token.touch()
        try:
            yield token
        finally:
            token.unlink(missing_ok=True)


def make_build_configs(scans: Sequence[Path], template: BuildConfig) -> list[BuildConfig]:
    """Return a copy of `template` for each scan, with an output folder inside `template.out`."""
    folders = choose_scene_folders(scans, template.out)
    return [replace(template, scan=scan, out=folder) for scan, folder in zip(scans, folders, strict=True)]


def build_batch(
    configs: Sequence[BuildConfig],
    skipped: Sequence[Path],
    workers: int | None,
    ray: bool,
    token: Path,
    folder_prefix: str = "",
    when_built: Callable[[BuildConfig], None] = lambda config: None,
) -> list[StepOutcome]:
    """Build the scans and return their outcomes in order, followed by those of the `skipped` folders.

    `folder_prefix` is the path from the batch's output folder to its scenes.
    """
    outcomes: dict[Path, StepOutcome] = {}
    try:
        for config, outcome in _build_outdated(configs, workers, ray, token):
            folder = None if outcome.is_bad else f"{folder_prefix}{config.out.name}"
            outcomes[config.out] = replace(outcome, source=str(config.scan), folder=folder)
            status = f"not built. {outcome.reason}" if outcome.is_bad else f"{outcome.status}."
            logger.info("%d of %d: %s is %s", len(outcomes), len(configs), outcome.name, status)
            if outcome.status == "built":
                when_built(config)
                for warning in outcome.warnings:
                    logger.warning(warning)
    except (KeyboardInterrupt, SystemExit):
        logger.warning("Stopped after %d of %d scans. Run it again to resume.", len(outcomes), len(configs))
        raise
    others = [StepOutcome(p.name, "passed over", "It holds no images.", source=str(p)) for p in skipped]
    return [outcomes[config.out] for config in configs] + others


def _build_outdated(
    configs: Sequence[BuildConfig], workers: int | None, ray: bool, token: Path
) -> Iterator[tuple[BuildConfig, StepOutcome]]:
    """Build the scenes that are not up to date, and yield every scan's outcome as soon as it is known."""
    outdated = []
    for config in configs:
        try:
            if is_up_to_date(config):
                yield config, _add_scene_metrics(config, StepOutcome(config.out.name, "up to date"))
            else:
                outdated.append(config)
        except Exception as error:
            yield config, StepOutcome.from_error(config.out.name, error)
    if not outdated:
        return
    pool = _open_build_pool(outdated, workers, ray, token)
    killed = []
    for config, outcome in _run_builds(outdated, pool, ray or len(pool) > 1):
        if isinstance(outcome, WorkerDiedError) and outcome.code == -signal.SIGKILL and len(pool) > 1:
            killed.append(config)
        else:
            yield config, _resolve_outcome(config, outcome)
    if killed:
        logger.info("%d builds were killed, perhaps for memory. They are tried one at a time.", len(killed))
        for config, outcome in _run_builds(killed, _open_build_pool(killed, 1, ray, token), ray):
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
    configs: Sequence[BuildConfig], pool: WorkerPool[object], is_parallel: bool
) -> Iterator[tuple[BuildConfig, Any]]:
    absolute = (replace(config, scan=config.scan.absolute(), out=config.out.absolute()) for config in configs)
    jobs = zip(configs, (partial(_build_in_worker, config, is_parallel) for config in absolute), strict=True)
    try:
        with closing(pool):
            yield from Scheduler(pool).run([JobGroup((), jobs)])
    finally:  # A worker that was killed leaves its partial output behind.
        for config in (config for config in configs if get_scratch_folder(config.out.resolve()).exists()):
            _remove_partial_output(config)


def _remove_partial_output(config: BuildConfig) -> None:
    """Delete the partial output of a killed build, by opening and closing its atomic output folder."""
    with suppress(InputError, OSError), open_atomic_output(config.out, "scene"):
        pass


def _build_in_worker(config: BuildConfig, is_parallel: bool, _: object) -> StepOutcome:
    log_to_console()
    if is_parallel:
        console.file = _PrefixedStderr(config.out.name)  # type: ignore[assignment]
    start_time = time.monotonic()
    try:
        build_with_robot(config)
        outcome = _add_scene_metrics(config, StepOutcome(config.out.name, "built"))
    except Exception as error:
        outcome = StepOutcome.from_error(config.out.name, error)
    return replace(outcome, seconds=round(time.monotonic() - start_time, 1))


def _resolve_outcome(config: BuildConfig, outcome: StepOutcome | WorkerDiedError) -> StepOutcome:
    if isinstance(outcome, StepOutcome):
        return outcome
    _remove_partial_output(config)  # The next builds may need the disk space.
    hint = OUT_OF_MEMORY_HINT if outcome.code == -signal.SIGKILL else ""
    return StepOutcome(config.out.name, "failed", f"Its process {outcome.description}.{hint}")


def _add_scene_metrics(config: BuildConfig, outcome: StepOutcome) -> StepOutcome:
    from simbridge.evaluation.grading import grade_scene

    manifest = read_manifest(config.out)
    return replace(
        outcome,
        objects=len(manifest.objects),
        psnr_db=manifest.quality.psnr_db,
        perceptual_distance=manifest.quality.perceptual_distance,
        grade=str(grade_scene(config.out, manifest).level),
        warnings=manifest.quality.warnings,
    )


class _PrefixedStderr:
    """A stream that prefixes each line on standard error. It is no terminal, so progress bars are off."""

    def __init__(self, name: str) -> None:
        self._name = name

    def write(self, text: str) -> int:
        return sys.stderr.write("".join(f"[{self._name}] {line}" for line in text.splitlines(keepends=True)))

    def flush(self) -> None:
        sys.stderr.flush()
