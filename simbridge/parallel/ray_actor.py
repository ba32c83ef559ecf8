"""What runs on a cluster's node: a Ray actor that unpacks parcels, and keeps one worker process.

The work is not done in the actor itself, so a policy that crashes can be told from a node that is lost.
"""

import fcntl
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray

from reconstruct.runtime.devices import DEVICE_VARIABLE
from simbridge.parallel.file_transfer import DEPOT, FileBundle
from simbridge.parallel.pool import ProcessPool
from simbridge.parallel.resources import environment_for

PREFIX = f"simbridge-depot-{os.getuid()}-"


class Host:
    def __init__(
        self, run: str, make: Callable[[], Any], threads: int, single_use: bool, folder: Path, device: str
    ) -> None:
        """`folder` is where the command was given. Work is done from there if this node has it too."""
        _remove_unused_depots()
        node = ray.get_runtime_context().get_node_id()[:12]
        self._depot = Path(tempfile.gettempdir(), f"{PREFIX}{run}-{node}")
        self._in_use = _shared(self._depot)
        with suppress(OSError):
            os.chdir(folder)
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "") if ray.get_gpu_ids() else ""
        environment = environment_for(threads, gpus) | {DEPOT: str(self._depot), DEVICE_VARIABLE: device}
        self._pool = ProcessPool(make, [environment], runs_user_code=False, single_use=single_use)

    def obstacle(self, drivers_version: str, paths: Sequence[Path]) -> str:
        """Why this node cannot take part. Empty if it can."""
        if version("simbridge") != drivers_version:
            return f"it has simbridge {version('simbridge')}, not {drivers_version}"
        return next((f"it does not see {path}" for path in paths if not path.exists()), "")

    def call(self, pickled: bytes, parcels: Sequence[tuple[FileBundle, Any]]) -> tuple[Any, Exception | None]:
        """Gives the pickled result or the worker's death, or else an error and its cause."""
        try:
            for parcel, contents in parcels:
                self._unpack(parcel, contents)
            self._pool.send(0, partial(_relayed, pickled), ())
            return self._pool.receive()[0], None
        except Exception as error:
            return error, RuntimeError(str(error.__cause__ or "On a node of the cluster."))

    def close(self) -> None:
        self._pool.close()
        os.close(self._in_use)
        _remove_unused_depots()

    def _unpack(self, parcel: FileBundle, contents: Any) -> None:
        """Only the first actor on a node fetches it."""
        place = parcel.place_in(self._depot)
        with (self._depot / f"{parcel.label}.lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if not place.exists():
                draft = place.parent / ".draft"
                draft.mkdir(parents=True, exist_ok=True)
                for name, content in zip(parcel.names, ray.get(contents), strict=True):
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(content)
                draft.rename(place)


def _relayed(pickled: bytes, held: Any) -> bytes:
    """So that the actor need not import what the work does."""
    return pickle.dumps(pickle.loads(pickled)(held))


def _shared(depot: Path) -> int:
    """Make it, and mark it as in use until the descriptor is closed."""
    while True:
        depot.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            handle = os.open(depot, os.O_RDONLY)
            fcntl.flock(handle, fcntl.LOCK_SH)
            if os.fstat(handle).st_nlink:
                return handle
            os.close(handle)


def _remove_unused_depots() -> None:
    for depot in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError):
            handle = os.open(depot, os.O_RDONLY)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(depot)
            finally:
                os.close(handle)
