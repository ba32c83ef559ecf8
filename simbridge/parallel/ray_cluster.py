"""Seats on a Ray cluster that is running. None is started here, as Ray listens on every interface."""

import logging
import math
import os
import re
import socket
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import cycle, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from reconstruct.core.errors import InputError
from reconstruct.runtime.devices import resolve_device_name
from reconstruct.runtime.extras import needing
from simbridge.parallel.file_transfer import FileBundle
from simbridge.parallel.pool import Call
from simbridge.parallel.resources import WorkerResources
from simbridge.parallel.worker_process import WorkerDiedError

with needing("ray", "--ray"):
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from simbridge.parallel.ray_actor import Host

logger = logging.getLogger(__name__)

ADVICE = "Start one with `ray start --head`, or set RAY_ADDRESS to its head."
CONNECT_SECONDS, CLOSING_SECONDS, QUIET_SECONDS = 5.0, 10.0, 60.0
MOST_FAILED_STARTS = 3


class Request(NamedTuple):
    node: str | None  # Where it would best be.
    cores: int
    gpus: float


def plan_actors(
    nodes: Mapping[str, Mapping[str, float]], workers: int | None, needs: WorkerResources, device: str
) -> list[Request]:
    """From the nodes' resources. Any beyond the cluster's room wait for it to grow."""
    by_node = []
    for node, has in nodes.items():
        cores, gpus = int(has.get("CPU", 0)), int(has.get("GPU", 0)) * (device != "cpu")
        if cores and (gpus or device != "cuda"):
            count = needs.room_in(cores, has.get("memory", math.inf), gpus)
            if workers is not None:
                count = min(
                    cores, needs.on_a_gpu * gpus or cores, max(count, math.ceil(workers / len(nodes)))
                )
            share = math.floor(1e4 / math.ceil(count / gpus)) / 1e4 if gpus else 0.0
            by_node.append([Request(node, cores // count, share)] * count)
    if not by_node:
        wanted = "a GPU" if device == "cuda" else "a core to spare"
        raise InputError(f"No node of the Ray cluster has {wanted}. Add one, or leave out --ray.")
    spread = [request for turn in zip_longest(*by_node) for request in turn if request]
    more = (request._replace(node=None) for request in cycle(spread))
    return [*spread, *islice(more, max(0, (workers or 0) - len(spread)))][:workers]


class RayPool:
    """A node takes part only if it sees the `shared` paths."""

    def __init__(
        self,
        make: Callable[[], Any],
        workers: int | None,
        needs: WorkerResources,
        device: str = "auto",
        *,
        most: int | None = None,
        single_use: bool = False,
        shared: Sequence[Path] = (),
    ) -> None:
        self._device = device = resolve_device_name(device)
        self._connected_here = _connect()
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self._requests = plan_actors(nodes, workers, needs, device)[:most]
        self._run, self._make, self._single_use, self._shared = (
            uuid.uuid4().hex[:12],
            make,
            single_use,
            shared,
        )
        self._actors: dict[int, Any] = {}
        self._starting: dict[Any, int] = {}
        self._busy: dict[Any, int] = {}
        self._sent: dict[FileBundle, Any] = {}
        self._failed_starts, self._obstacles = [0] * len(self._requests), set[str]()
        for seat in range(len(self._requests)):
            self._start(seat)
        used = len({request.node for request in self._requests} - {None})
        logger.info("Ray: %d workers on %d of %d nodes.", len(self._requests), used, len(nodes))

    def __len__(self) -> int:
        return len(self._requests)

    def free_seats(self) -> list[int]:
        taken = {*self._starting.values(), *self._busy.values()}
        return [seat for seat in self._actors if seat not in taken]

    def send(self, seat: int, call: Call, parcels: Sequence[FileBundle]) -> None:
        for parcel in parcels:
            if parcel not in self._sent:
                self._sent[parcel] = ray.put([(parcel.folder / name).read_bytes() for name in parcel.names])
        # Ray fetches a reference that is an argument, but not one inside an argument.
        inside = [(parcel, self._sent[parcel]) for parcel in parcels]
        self._busy[self._actors[seat].call.remote(cloudpickle.dumps(call), inside)] = seat

    def receive(self) -> dict[int, Any]:
        since, ready = time.monotonic(), list[Any]()
        while not ready:
            ready, _ = ray.wait([*self._busy, *self._starting], timeout=1.0)
            if not self._busy and time.monotonic() - since > QUIET_SECONDS:
                logger.warning("Waiting for the Ray cluster to have room. `ray status` shows what holds it.")
                since = math.inf
        if ready[0] in self._starting:
            self._started(self._starting.pop(ready[0]), ready[0])
            return {}
        seat = self._busy.pop(ready[0])
        try:
            content, cause = ray.get(ready[0])
        except RayError:
            self._start(seat)
            return {seat: WorkerDiedError(None, None)}
        if cause is not None:
            raise content from cause
        return {seat: content if isinstance(content, WorkerDiedError) else cloudpickle.loads(content)}

    def close(self) -> None:
        try:
            if closing := [self._actors[seat].close.remote() for seat in self.free_seats()]:
                ray.wait(closing, num_returns=len(closing), timeout=CLOSING_SECONDS)
            while self._actors:
                ray.kill(self._actors.popitem()[1])
        finally:
            if self._connected_here:
                ray.shutdown()

    def _start(self, seat: int) -> None:
        if seat in self._actors:
            ray.kill(self._actors[seat])
        node, cores, gpus = self._requests[seat]
        placing = NodeAffinitySchedulingStrategy(node, soft=True) if node else "SPREAD"
        kind: Any = ray.remote(Host).options(num_cpus=cores, num_gpus=gpus, scheduling_strategy=placing)
        self._actors[seat] = actor = kind.remote(
            self._run, self._make, cores, self._single_use, Path.cwd(), self._device
        )
        self._starting[actor.obstacle.remote(version("simbridge"), self._shared)] = seat

    def _started(self, seat: int, answer: Any) -> None:
        try:
            obstacle = ray.get(answer)
        except RayError as error:
            self._failed_starts[seat] += 1
            if self._failed_starts[seat] < MOST_FAILED_STARTS:
                return self._start(seat)
            obstacle = f"a worker does not start there ({str(error).strip().splitlines()[-1]:.200})"
        if not obstacle:
            self._failed_starts[seat] = 0
            return None
        ray.kill(self._actors.pop(seat))
        if not self._actors:
            raise InputError(
                f"No node of the Ray cluster can take part: {obstacle}. Each needs this simbridge installed"
                + (", and the scans and the output folder at the same paths." if self._shared else ".")
            )
        if obstacle not in self._obstacles:
            self._obstacles.add(obstacle)
            logger.warning("A node of the Ray cluster is left out: %s.", obstacle)
        return None


def _connect() -> bool:
    """Whether it had to be done."""
    if ray.is_initialized():
        return False
    address = os.environ.get("RAY_ADDRESS") or "auto"
    if address == "local":
        raise InputError(f"RAY_ADDRESS is 'local', which is no running cluster. {ADVICE}")
    try:
        # Ray would try for many minutes.
        if given := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:(\d+)", address):
            socket.create_connection((given[1], int(given[2])), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (RuntimeError, RayError) as error:  # Another version of Ray or Python, or the wrong token.
        raise InputError(f"The Ray cluster cannot be joined: {' '.join(str(error).split()):.300}") from error
    except (OSError, ValueError, OverflowError) as error:
        with suppress(Exception):
            ray.shutdown()
        where = "" if address == "auto" else f" at {address}"
        token = "If it runs, this machine may lack its token."
        raise InputError(f"No Ray cluster answers{where}. {ADVICE} {token}") from error
    return True
