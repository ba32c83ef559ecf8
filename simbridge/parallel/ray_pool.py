"""A worker pool on a running Ray cluster. No cluster is started here, as Ray listens on every interface."""

import fcntl
import logging
import math
import os
import pickle
import re
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice, zip_longest
from pathlib import Path
from typing import Any, Generic, NamedTuple

import cloudpickle
from filelock import FileLock

from reconstruct.core.errors import InputError
from reconstruct.runtime.devices import DEVICE_VARIABLE, resolve_device_name
from reconstruct.runtime.extras import require_extra
from reconstruct.runtime.locks import remove_abandoned_folders
from simbridge.parallel.file_transfer import STAGING_VARIABLE, FileBundle
from simbridge.parallel.pool import ProcessPool, W, WorkerDiedError
from simbridge.parallel.resources import WorkerResources, make_worker_environment

with require_extra("ray", "--ray"):
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

logger = logging.getLogger(__name__)

START_CLUSTER_ADVICE = "Start one with `ray start --head`, or set RAY_ADDRESS to its head."
CONNECT_TIMEOUT_S = 5.0
CLOSE_TIMEOUT_S = 10.0
WAIT_WARNING_DELAY_S = 60.0
MAX_FAILED_STARTS = 3
STAGING_PREFIX = f"simbridge-staging-{os.getuid()}-"


class ActorRequest(NamedTuple):
    node: str | None  # The preferred node.
    cores: int
    gpus: float


def plan_actors(
    nodes: Mapping[str, Mapping[str, float]], workers: int | None, resources: WorkerResources, device: str
) -> list[ActorRequest]:
    """Return a Ray resource request per worker, spread over the nodes. Surplus requests name no node."""
    by_node = []
    for node, capacity in nodes.items():
        cores = int(capacity.get("CPU", 0))
        gpus = 0 if device == "cpu" else int(capacity.get("GPU", 0))
        if cores and (gpus or device != "cuda"):
            count = resources.count_fitting(cores, capacity.get("memory", math.inf), gpus)
            if workers is not None:
                wanted_count = max(count, math.ceil(workers / len(nodes)))
                count = min(cores, resources.max_per_gpu * gpus or cores, wanted_count)
            share = math.floor(1e4 / math.ceil(count / gpus)) / 1e4 if gpus else 0.0
            by_node.append([ActorRequest(node, cores // count, share)] * count)
    if not by_node:
        wanted = "a GPU" if device == "cuda" else "a core to spare"
        raise InputError(f"No node of the Ray cluster has {wanted}. Add one, or leave out --ray.")
    spread = [request for turn in zip_longest(*by_node) for request in turn if request]
    more = (request._replace(node=None) for request in cycle(spread))
    return [*spread, *islice(more, max(0, (workers or 0) - len(spread)))][:workers]


class RayPool(Generic[W]):
    """A `WorkerPool` with one Ray actor per worker. `open_pool` describes the arguments."""

    def __init__(
        self,
        make_worker: Callable[[], W],
        workers: int | None,
        resources: WorkerResources,
        device: str,
        max_workers: int | None,
        single_use: bool,
        shared_paths: Sequence[Path],
    ) -> None:
        self._device = device = resolve_device_name(device)
        self._connected_here = _connect()
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self._requests = plan_actors(nodes, workers, resources, device)[:max_workers]
        self._run = uuid.uuid4().hex[:12]
        self._make, self._single_use, self._shared = make_worker, single_use, shared_paths
        self._actors: dict[int, Any] = {}
        self._starting: dict[Any, int] = {}
        self._busy: dict[Any, int] = {}
        self._sent: dict[FileBundle, Any] = {}
        self._failed_starts = [0] * len(self._requests)
        self._problems: set[str] = set()
        for index in range(len(self._requests)):
            self._start(index)
        used = len({request.node for request in self._requests} - {None})
        logger.info("Ray: %d workers on %d of %d nodes.", len(self._requests), used, len(nodes))

    def __len__(self) -> int:
        return len(self._requests)

    def list_idle(self) -> list[int]:
        taken = {*self._starting.values(), *self._busy.values()}
        return [index for index in self._actors if index not in taken]

    def submit(self, index: int, call: Callable[[W], object], files: Sequence[FileBundle] = ()) -> None:
        for bundle in files:
            if bundle not in self._sent:
                self._sent[bundle] = ray.put([(bundle.folder / name).read_bytes() for name in bundle.names])
        # Ray fetches a reference that is an argument, but not one inside an argument.
        inside = [(bundle, self._sent[bundle]) for bundle in files]
        self._busy[self._actors[index].call.remote(cloudpickle.dumps(call), inside)] = index

    def collect(self) -> dict[int, Any]:
        since = time.monotonic()
        ready: list[Any] = []
        while not ready:
            ready, _ = ray.wait([*self._busy, *self._starting], timeout=1.0)
            if not self._busy and time.monotonic() - since > WAIT_WARNING_DELAY_S:
                logger.warning("Waiting for the Ray cluster to have room. `ray status` shows what holds it.")
                since = math.inf
        if ready[0] in self._starting:
            self._finish_start(self._starting.pop(ready[0]), ready[0])
            return {}
        index = self._busy.pop(ready[0])
        try:
            content, cause = ray.get(ready[0])
        except RayError:
            self._start(index)
            return {index: WorkerDiedError(None, None)}
        if cause is not None:
            raise content from cause
        return {index: content if isinstance(content, WorkerDiedError) else cloudpickle.loads(content)}

    def close(self) -> None:
        try:
            if closing := [self._actors[index].close.remote() for index in self.list_idle()]:
                ray.wait(closing, num_returns=len(closing), timeout=CLOSE_TIMEOUT_S)
            while self._actors:
                ray.kill(self._actors.popitem()[1])
        finally:
            if self._connected_here:
                ray.shutdown()

    def _start(self, index: int) -> None:
        if index in self._actors:
            ray.kill(self._actors[index])
        node, cores, gpus = self._requests[index]
        strategy = NodeAffinitySchedulingStrategy(node, soft=True) if node else "SPREAD"
        actor_class: Any = ray.remote(WorkerActor)
        factory = actor_class.options(num_cpus=cores, num_gpus=gpus, scheduling_strategy=strategy)
        actor = factory.remote(self._run, self._make, cores, self._single_use, Path.cwd(), self._device)
        self._actors[index] = actor
        self._starting[actor.check_node.remote(version("simbridge"), self._shared)] = index

    def _finish_start(self, index: int, answer: Any) -> None:
        try:
            problem = ray.get(answer)
        except RayError as error:
            self._failed_starts[index] += 1
            if self._failed_starts[index] < MAX_FAILED_STARTS:
                return self._start(index)
            problem = f"a worker does not start there ({str(error).strip().splitlines()[-1]:.200})"
        if not problem:
            self._failed_starts[index] = 0
            return None
        ray.kill(self._actors.pop(index))
        if not self._actors:
            raise InputError(
                f"No node of the Ray cluster can take part: {problem}. Each needs this simbridge installed"
                + (", and the scans and the output folder at the same paths." if self._shared else ".")
            )
        if problem not in self._problems:
            self._problems.add(problem)
            logger.warning("A node of the Ray cluster is left out: %s.", problem)
        return None


def _connect() -> bool:
    """Connect to the Ray cluster. Return False if this process was already connected."""
    if ray.is_initialized():
        return False
    address = os.environ.get("RAY_ADDRESS") or "auto"
    if address == "local":
        raise InputError(f"RAY_ADDRESS is 'local', which is no running cluster. {START_CLUSTER_ADVICE}")
    try:
        # Check the port first, since Ray would keep retrying for many minutes.
        if given := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:(\d+)", address):
            socket.create_connection((given[1], int(given[2])), CONNECT_TIMEOUT_S).close()
        ray.init(address, logging_level=logging.ERROR)
    except (RuntimeError, RayError) as error:  # Another version of Ray or Python, or the wrong token.
        raise InputError(f"The Ray cluster cannot be joined: {' '.join(str(error).split()):.300}") from error
    except (OSError, ValueError, OverflowError) as error:
        with suppress(Exception):
            ray.shutdown()
        where = "" if address == "auto" else f" at {address}"
        token = "If it runs, this machine may lack its token."
        raise InputError(f"No Ray cluster answers{where}. {START_CLUSTER_ADVICE} {token}") from error
    return True


class WorkerActor:
    """The Ray actor on a cluster node. It unpacks file bundles and keeps one worker process.

    The work does not run in the actor itself, so a crashing policy can be told from a lost node. `folder` is
    the command's working directory, which the worker uses if this node has it too.
    """

    def __init__(
        self, run: str, make: Callable[[], Any], threads: int, single_use: bool, folder: Path, device: str
    ) -> None:
        remove_abandoned_folders(STAGING_PREFIX)
        node = ray.get_runtime_context().get_node_id()[:12]
        self._staging = Path(tempfile.gettempdir(), f"{STAGING_PREFIX}{run}-{node}")
        self._in_use = _open_staging(self._staging)
        with suppress(OSError):
            os.chdir(folder)
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "") if ray.get_gpu_ids() else ""
        environment = make_worker_environment(threads, gpus)
        environment |= {STAGING_VARIABLE: str(self._staging), DEVICE_VARIABLE: device}
        self._pool = ProcessPool(make, [environment], runs_user_code=False, single_use=single_use)

    def check_node(self, driver_version: str, paths: Sequence[Path]) -> str:
        """Return the reason why this node cannot take part, or "" if it can."""
        if version("simbridge") != driver_version:
            return f"it has simbridge {version('simbridge')}, not {driver_version}"
        return next((f"it does not see {path}" for path in paths if not path.exists()), "")

    def call(self, pickled: bytes, bundles: Sequence[tuple[FileBundle, Any]]) -> tuple[Any, Exception | None]:
        """Run a call. Return (pickled result, None), (`WorkerDiedError`, None) or (exception, its cause)."""
        try:
            for bundle, contents in bundles:
                self._unpack(bundle, contents)
            self._pool.submit(0, partial(_run_pickled, pickled))
            return self._pool.collect()[0], None
        except Exception as error:
            return error, RuntimeError(str(error.__cause__ or "On a node of the cluster."))

    def close(self) -> None:
        self._pool.close()
        os.close(self._in_use)
        remove_abandoned_folders(STAGING_PREFIX)

    def _unpack(self, bundle: FileBundle, contents: Any) -> None:
        """Write a bundle's files, unless another actor on this node already has."""
        folder = bundle.path_in(self._staging)
        with FileLock(self._staging / f"{bundle.label}.lock"):
            if not folder.exists():
                draft = folder.parent / ".draft"
                draft.mkdir(parents=True, exist_ok=True)
                for name, content in zip(bundle.names, ray.get(contents), strict=True):
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(content)
                draft.rename(folder)


def _run_pickled(pickled: bytes, worker: Any) -> bytes:
    """Run a pickled call in the worker, so that the actor need not import the call's modules."""
    return pickle.dumps(pickle.loads(pickled)(worker))


def _open_staging(staging: Path) -> int:
    """Create the staging folder, and return a file descriptor that holds a shared lock on it."""
    while True:
        staging.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            handle = os.open(staging, os.O_RDONLY)
            fcntl.flock(handle, fcntl.LOCK_SH)  # filelock cannot share a lock on a folder.
            if os.fstat(handle).st_nlink:
                return handle
            os.close(handle)
