"""A connection to PyBullet that prints nothing."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Integral
from typing import Any, Self

from reconstruct.core.errors import InputError
from reconstruct.runtime.native_output import silenced

with silenced():  # It prints a banner.
    import pybullet

BASE_LINK = -1


class Client:
    """PyBullet's functions, bound to one simulation."""

    def __init__(self, client_id: int, owned: bool) -> None:
        self.id = client_id
        self._disconnect = weakref.finalize(self, _disconnect, client_id) if owned else None

    @classmethod
    def connect(cls) -> Self:
        return cls(pybullet.connect(pybullet.DIRECT), owned=True)

    @classmethod
    def borrow(cls, client: Any) -> Self:
        """The user's own simulation, given as a `BulletClient` or a client id."""
        client_id = getattr(client, "_client", client)
        if not isinstance(client_id, Integral) or not pybullet.isConnected(int(client_id)):
            raise InputError(
                f"{client!r:.60} is not a connected PyBullet client. "
                "Give a BulletClient, or the id that pybullet.connect returned."
            )
        return cls(int(client_id), owned=False)

    def close(self) -> None:
        if self._disconnect is not None:
            self._disconnect()
        self.id = -1  # PyBullet hands the old id to the next client.

    def __getattr__(self, name: str) -> Any:
        return partial(getattr(pybullet, name), physicsClientId=self.id)

    @contextmanager
    def reading_files(self) -> Iterator[None]:
        """Load meshes quietly and afresh: PyBullet caches them by name, even if the file has changed."""
        self.setPhysicsEngineParameter(enableFileCaching=0)
        try:
            with silenced():
                yield
        finally:
            self.setPhysicsEngineParameter(enableFileCaching=1)


def _disconnect(client_id: int) -> None:
    with suppress(pybullet.error):  # The user's own code has disconnected it.
        pybullet.disconnect(client_id)
