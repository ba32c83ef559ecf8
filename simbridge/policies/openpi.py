"""Policies on a server that speaks the openpi protocol: msgpack over a WebSocket."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urlsplit

import msgpack
import numpy as np
from PIL import Image
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.frames import CloseCode
from websockets.headers import build_authorization_basic
from websockets.sync.client import ClientConnection, connect

from reconstruct.core.errors import InputError
from reconstruct.runtime.hashing import hash_value
from simbridge.core.arguments import check_finite_array
from simbridge.core.credentials import redact
from simbridge.policies.guard import InfrastructureError, PolicyError
from simbridge.policies.names import DEFAULT_KEY_VARIABLE, KEY_OPTION, SCHEMES, ServerAddress, get_policy_name
from simbridge.policies.options import PolicyOptions
from simbridge.policies.protocol import ActionUnits, Fingerprint, Policy, PolicyLoader
from simbridge.robots.control_modes import ARM, GRIPPER, join_groups, split_groups

DEFAULT_PORT = 8000
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
MAX_RESTART_WAIT_S = 10.0  # A server that has answered before is given this long to come back.
MAX_HANDSHAKE_S = 60.0  # The limit for connecting, and again for the metadata. A busy server answers late.

DROID_IMAGE_SIZE_PX = 224
DROID_JOINTS = 7
DROID_HORIZON = 8
DROID_ACTION_SPACES = ("joint_velocity", "joint_position")
DROID_MAX_SPEED_RAD_S = 0.2 * 15  # A velocity of 1 asks for 0.2 rad in a step, at 15 Hz.


class OpenpiPolicy(Policy):
    """An openpi client that sends observations under simbridge's names, and the instruction as `prompt`.

    The protocol has no reset, so each episode has a connection of its own.
    """

    def __init__(self, address: ServerAddress, options: PolicyOptions, cameras: tuple[str, ...] = ()) -> None:
        self.spec = options.make_spec(cameras, DROID_IMAGE_SIZE_PX if cameras else None)
        try:
            parts = urlsplit(address.url)
            lacks_port = parts.port is None and parts.scheme == "ws"
        except ValueError as error:
            raise InputError(f"{address.url} is invalid ({error}). Give one like ws://host:8000.") from None
        if not parts.hostname:
            raise InputError(f"{address.url} names no host. Give one like ws://host:8000.")
        netloc = f"{parts.netloc}:{DEFAULT_PORT}" if lacks_port else parts.netloc
        self._address = parts._replace(netloc=netloc).geturl()
        self._headers, self._secrets = _authorize(address, options)
        self._is_local = parts.hostname in LOOPBACK_HOSTS
        self._horizon = options.get_number("horizon", int)
        self._prompt = options.given.get("prompt")
        self._socket: ClientConnection | None = None
        self._has_answered = False

    def reset(self, seed: int, instruction: str) -> None:
        self._instruction = self._prompt or instruction

    def prepare(self, env: object) -> None:
        """Open the episode's connection. The wait for the server is not part of the policy's time limit."""
        self.close()
        deadline = time.monotonic() + (MAX_RESTART_WAIT_S if self._has_answered else 0.0)
        while True:
            try:
                self._connect()
                break
            except (OSError, WebSocketException) as error:
                self.close()
                if time.monotonic() >= deadline:
                    reason = self._redact(f"Cannot reach {self._address}: {error}")
                    raise InfrastructureError("unreachable", reason) from None
                time.sleep(0.25)
        self._has_answered = True

    def __call__(self, observation: Mapping[str, np.ndarray]) -> Any:
        return self._request_chunk(dict(observation))

    def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket is not None:
            socket.close()

    def _connect(self) -> None:
        self._socket = connect(
            self._address,
            additional_headers=self._headers,
            proxy=None if self._is_local else True,
            compression=None,
            max_size=None,
            open_timeout=MAX_HANDSHAKE_S,
            ping_interval=None,  # A server that is busy compiling answers no ping.
            close_timeout=0.2,
        )
        self._socket.recv(MAX_HANDSHAKE_S)  # The server begins by sending its metadata.

    def _redact(self, text: str) -> str:
        """Remove this connection's secrets from text, since a server's error may quote the headers."""
        return redact(text, self._secrets)

    def _request_chunk(self, request: dict[str, Any]) -> np.ndarray:
        reply = self._exchange(request | {"prompt": self._instruction})
        if not isinstance(reply, dict) or "actions" not in reply:
            excerpt = self._redact(repr(reply))[:100]
            raise PolicyError("bad_action", f"The server's reply has no actions: {excerpt}")
        try:
            return np.atleast_2d(check_finite_array("The server's reply", reply["actions"]))[: self._horizon]
        except InputError as error:
            raise PolicyError("bad_action", self._redact(str(error))) from None

    def _exchange(self, request: dict[str, Any]) -> Any:
        assert self._socket is not None, "prepare connects"
        try:
            self._socket.send(pack(request))
            reply = self._socket.recv()
        except (OSError, WebSocketException) as error:
            if _is_handler_error(error):
                raise PolicyError("raised", self._redact(f"On the server: {error}")) from None
            reason = self._redact(f"{self._address} went away: {error}")
            raise InfrastructureError("disconnected", reason) from None
        if isinstance(reply, str):  # The server reports an exception by sending its traceback as text.
            last_line = self._redact(reply).strip().rpartition("\n")[2]
            raise PolicyError("raised", f"On the server: {last_line}")
        return unpack(reply)


class DroidUnits(ActionUnits):
    """DROID's action units: the gripper closes above 0.5, and joint velocities range from -1 to 1."""

    def __init__(self, action_space: str) -> None:
        self._action_space = action_space

    def convert_actions(self, actions: np.ndarray) -> np.ndarray:
        terms = split_groups(actions)
        if self._action_space == "joint_velocity":
            terms[ARM] = DROID_MAX_SPEED_RAD_S * np.clip(terms[ARM], -1, 1)
        terms[GRIPPER] = np.where(terms[GRIPPER] > 0.5, 1.0, -1.0)
        return join_groups(terms)


class DroidPolicy(OpenpiPolicy):
    """A client with the keys, images and units of checkpoints that were trained on DROID."""

    def __init__(self, address: ServerAddress, options: PolicyOptions) -> None:
        if options.given.get("action_space") not in DROID_ACTION_SPACES:
            raise InputError(
                f"{address.url}: DROID checkpoints give velocities or positions, and do not say which. "
                "Add &action_space=joint_velocity or &action_space=joint_position."
            )
        roles = {"exterior": "fixed", "wrist": "wrist"}
        self._cameras = tuple(f"rgb_{options.given.get(role, default)}" for role, default in roles.items())
        super().__init__(address, options, self._cameras)
        self.spec = replace(self.spec, units=DroidUnits(options.given["action_space"]))
        self._horizon = self._horizon or DROID_HORIZON

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        if (joints := len(observation["joint_positions"])) != DROID_JOINTS:
            raise InputError(f"A DROID policy drives {DROID_JOINTS} joints, and this robot has {joints}.")
        exterior, wrist = (_resize_with_pad(observation[name]) for name in self._cameras)
        request = {
            "observation/exterior_image_1_left": exterior,
            "observation/wrist_image_left": wrist,
            "observation/joint_position": observation["joint_positions"],
            "observation/gripper_position": observation["gripper"],
        }
        return self._request_chunk(request)


def _load(source: str) -> Policy:
    address = ServerAddress.parse(source)
    if address is None or address.scheme not in SCHEMES:
        name = get_policy_name(source)
        raise InputError(f"The policy {name!r} is not a WebSocket. Give its address as ws://host:port.")
    names = ("preset", "horizon", "prompt", KEY_OPTION)
    options = PolicyOptions(address.url, address.query, (*names, "exterior", "wrist"))
    if options.get_choice("preset", ("", "droid")):
        return DroidPolicy(address, options)
    return OpenpiPolicy(address, PolicyOptions(address.url, address.query, names))


def _authorize(address: ServerAddress, options: PolicyOptions) -> tuple[dict[str, str], list[str]]:
    """Return the headers that authorize a connection, and the secrets in them."""
    given_variable = options.given.get(KEY_OPTION)
    if address.userinfo:
        if given_variable:
            raise InputError(f"{address.url} has both a password and {KEY_OPTION}. Give one of them.")
        user, _, password = map(unquote, address.userinfo.partition(":"))
        header = build_authorization_basic(user, password)
        return {"Authorization": header}, [header.removeprefix("Basic "), password or user]
    variable = DEFAULT_KEY_VARIABLE if given_variable is None else given_variable
    key = os.environ.get(variable, "").strip()  # A key that was read from a file ends in a line break.
    if given_variable and not key:
        # The value is not shown, since it may be the key itself.
        raise InputError(f"{address.url}: {KEY_OPTION} must name an environment variable that holds the key.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds a line break or a character that no header can. Set it again.")
    return {"Authorization": f"Api-Key {key}"} if key else {}, [key]


def _is_handler_error(error: Exception) -> bool:
    """Return whether the server closed the connection because its own code raised an exception."""
    close = error.rcvd if isinstance(error, ConnectionClosed) else None
    return close is not None and close.code == CloseCode.INTERNAL_ERROR and "keepalive" not in close.reason


def pack(message: Any) -> bytes:
    return bytes(msgpack.packb(message, default=_encode_numpy))


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, object_hook=_decode_numpy)


def _encode_numpy(value: np.ndarray | np.generic) -> dict[bytes, Any]:
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _decode_numpy(entries: dict[Any, Any]) -> Any:
    if b"__ndarray__" in entries:
        return np.frombuffer(entries[b"data"], entries[b"dtype"]).reshape(entries[b"shape"])
    return np.array(entries[b"data"], entries[b"dtype"])[()] if b"__npgeneric__" in entries else entries


def _resize_with_pad(image: np.ndarray) -> np.ndarray:
    """Fit an image into DROID's square input, keeping its aspect ratio and padding it with black."""
    scale = max(image.shape[:2]) / DROID_IMAGE_SIZE_PX
    height, width = (int(side / scale) for side in image.shape[:2])
    top, left = (DROID_IMAGE_SIZE_PX - height) // 2, (DROID_IMAGE_SIZE_PX - width) // 2
    square = Image.new("RGB", (DROID_IMAGE_SIZE_PX, DROID_IMAGE_SIZE_PX))
    square.paste(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR), (left, top))
    return np.asarray(square)


LOADER = PolicyLoader(
    forms=("ws://host:port",),
    matches=lambda source: ServerAddress.parse(source) is not None,
    load=_load,
    fingerprint=lambda source: Fingerprint(hash_value(get_policy_name(source)), is_complete=False),
)
