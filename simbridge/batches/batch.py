"""A batch from end to end: one run at a time in its folder, and an account of every scan."""

import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from reconstruct.config import BuildConfig
from reconstruct.runtime.atomic_output import lock_output
from simbridge.batches.builds import _build_outdated
from simbridge.batches.discovery import DiscoveredScans, choose_scene_folders
from simbridge.batches.outcomes import StepOutcome

logger = logging.getLogger(__name__)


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
