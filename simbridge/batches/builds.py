"""Build many scans, each in a process of its own, so that none can stop the others."""

import logging
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.runtime.atomic_output import claimed, scratch_of
from reconstruct.runtime.progress import console, log_to_console
from reconstruct.scans.formats import read_scan
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.validation import check_buildable
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import read_manifest
from simbridge.batches.outcomes import Outcome
from simbridge.building.config import Order
from simbridge.core.arguments import whole_number
from simbridge.parallel.backends import open_pool
from simbridge.parallel.pool import WorkerPool
from simbridge.parallel.resources import BUILD_RESOURCES
from simbridge.parallel.scheduler import JobGroup, Scheduler
from simbridge.parallel.worker_process import WorkerDiedError
from simbridge.robots.description import describe_robot

logger = logging.getLogger(__name__)

OUT_OF_MEMORY = " That is how the system ends a process when memory runs out. Try a lower quality."


def build_one(order: Order) -> Manifest:
    """In this process."""
    scan = read_scan(order.scan, **order.reading)
    check_buildable(scan)
    # It loads PyTorch, which a bad scan should not have to wait for.
    from simbridge.building.build import carry_out

    return carry_out(order, scan)


def is_up_to_date(order: Order) -> bool:
    if (reason := order.reason_to_build()) is None:
        if scratch_of(order.out.resolve()).exists():  # A run was killed just as it was done.
            with suppress(InputError), claimed(order.out, "scene") as claim:
                shutil.rmtree(claim.kept / order.inputs().key(), ignore_errors=True)
        return True
    if reason:
        logger.info("%s is built again, since %s.", order.out, reason)
    return False


def check_settings(order: Order, workers: int | None, ray: bool) -> None:
    """Refuse what would make every build fail alike."""
    from reconstruct.config import BuildSettings

    whole_number("workers", 1 if workers is None else workers, at_least=1)
    ScanOptions(**order.reading)
    describe_robot(order.robot)
    elsewhere = ray and order.device in ("auto", "cuda")
    device, rasterizer = ("cpu", "simbridge") if elsewhere else (order.device, order.rasterizer)
    BuildSettings.checked(
        order.quality,
        device,
        order.hold_out,
        rasterizer,
        order.splats,
        order.segmenter,
        order.masks,
        order.sam_weights,
    )


def build_all(
    orders: Sequence[Order], workers: int | None, ray: bool, token: Path
) -> Iterator[tuple[Order, Outcome]]:
    """As they end. A cluster's node must see the file `token`, which is in the output folder."""
    waiting = []
    for order in orders:
        try:
            if is_up_to_date(order):
                yield order, _of_scene(order, Outcome(order.out.name, "up to date"))
            else:
                waiting.append(order)
        except Exception as error:
            yield order, Outcome.of_error(order.out.name, error)
    if not waiting:
        return
    pool, crowded_out = _open_build_pool(waiting, workers, ray, token), []
    for order, outcome in _run_builds(waiting, pool, ray or len(pool) > 1):
        if isinstance(outcome, WorkerDiedError) and outcome.code == -signal.SIGKILL and len(pool) > 1:
            crowded_out.append(order)
        else:
            yield order, _settled(order, outcome)
    if crowded_out:
        logger.info(
            "%d builds were killed, perhaps for memory. They are tried one at a time.", len(crowded_out)
        )
        for order, outcome in _run_builds(crowded_out, _open_build_pool(crowded_out, 1, ray, token), ray):
            yield order, _settled(order, outcome)


def _open_build_pool(
    orders: Sequence[Order], workers: int | None, ray: bool, token: Path
) -> WorkerPool[object]:
    shared = [token, *{order.scan.absolute().parent for order in orders if order.scan.exists()}]
    return open_pool(
        object,
        workers,
        BUILD_RESOURCES,
        orders[0].device,
        ray=ray,
        max_workers=len(orders),
        single_use=True,
        shared_paths=shared,
    )


def _run_builds(
    orders: Sequence[Order], pool: WorkerPool[object], side_by_side: bool
) -> Iterator[tuple[Order, Any]]:
    sent = (replace(order, scan=order.scan.absolute(), out=order.out.absolute()) for order in orders)
    jobs = zip(orders, (partial(_attempt, order, side_by_side) for order in sent), strict=True)
    try:
        with closing(pool):
            yield from Scheduler(pool).run([JobGroup((), jobs)])
    finally:  # A worker that was killed has left its draft.
        for order in (order for order in orders if scratch_of(order.out.resolve()).exists()):
            _clear_draft(order)


def _clear_draft(order: Order) -> None:
    with suppress(InputError, OSError), claimed(order.out, "scene"):
        pass


def _attempt(order: Order, side_by_side: bool, _: object) -> Outcome:
    """In a worker."""
    log_to_console()
    if side_by_side:
        console.file = _Labelled(order.out.name)  # type: ignore[assignment]
    began = time.monotonic()
    try:
        build_one(order)
        outcome = _of_scene(order, Outcome(order.out.name, "built"))
    except Exception as error:
        outcome = Outcome.of_error(order.out.name, error)
    return replace(outcome, seconds=round(time.monotonic() - began, 1))


def _settled(order: Order, outcome: Outcome | WorkerDiedError) -> Outcome:
    if isinstance(outcome, Outcome):
        return outcome
    _clear_draft(order)  # Now, as the next builds may need its room.
    hint = OUT_OF_MEMORY * (outcome.code == -signal.SIGKILL)
    return Outcome(order.out.name, "failed", f"Its process {outcome.how}.{hint}")


def _of_scene(order: Order, outcome: Outcome) -> Outcome:
    from simbridge.evaluation.grading import grade

    manifest = read_manifest(order.out)
    return replace(
        outcome,
        objects=len(manifest.objects),
        psnr_db=manifest.quality.psnr_db,
        grade=str(grade(order.out, manifest).level),
        warnings=manifest.quality.warnings,
    )


class _Labelled:
    """Standard error, with a name before each line. It is no terminal, so no bars are drawn on it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def write(self, text: str) -> int:
        return sys.stderr.write("".join(f"[{self._name}] {line}" for line in text.splitlines(keepends=True)))

    def flush(self) -> None:
        sys.stderr.flush()
