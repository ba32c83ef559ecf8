import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from websockets.sync.server import serve

from simbridge import InputError, evaluate
from simbridge.policies.loading import resolve_policy
from simbridge.policies.openpi import pack, unpack

OPENPI = Path(sys.prefix) / "openpi"


@pytest.fixture
def server():
    """Starts one on a free port, which answers each message with `answer(connection, bytes)`."""

    def start(answer):
        def talk(connection):
            connection.send(pack({"name": "test"}))
            for message in connection:
                if (reply := answer(connection, message)) is not None:
                    connection.send(reply)

        running = stack.enter_context(serve(talk, "127.0.0.1", 0, compression=None, max_size=None))
        threading.Thread(target=running.serve_forever, daemon=True).start()
        return f"ws://127.0.0.1:{running.socket.getsockname()[1]}"

    with ExitStack() as stack:
        yield start


def reach(connection, message):
    seen = unpack(message)
    assert seen["prompt"]
    move = np.clip((seen["state"][:3] - seen["tool_pose"][:3]) / 0.03, -1, 1)
    return pack({"actions": np.tile(np.append(move, np.zeros(4)), (10, 1))})


def test_the_droid_preset_sends_the_same_bytes_as_openpis_own_client(server, tmp_path):
    if not OPENPI.is_dir():
        pytest.skip("openpi's client is not installed; run scripts/setup --for-tests")
    rng, requests = np.random.default_rng(0), []
    actions = rng.uniform(-1.5, 1.5, (10, 8)).astype(np.float32)
    address = server(
        lambda _, message: requests.append(message) or pack({"actions": actions, "step": np.int64(1)})
    )
    seen = {
        "rgb_fixed": rng.integers(0, 256, (180, 320, 3), np.uint8),
        "rgb_wrist": rng.integers(0, 256, (224, 168, 3), np.uint8),
        "joint_positions": rng.random(7, np.float32),
        "gripper": rng.random(1, np.float32),
    }
    np.savez(tmp_path / "seen.npz", **seen)
    script = Path(__file__).with_name("inside_openpi.py")
    line = [sys.executable, "-P", script, address, tmp_path / "seen.npz", tmp_path / "got.npy"]
    subprocess.run(
        line, env=os.environ | {"PYTHONPATH": str(OPENPI), "no_proxy": "*"}, check=True, timeout=120
    )
    assert np.array_equal(np.load(tmp_path / "got.npy"), actions)
    for space, arm in (
        ("joint_velocity", 3 * actions[:8, :7].clip(-1, 1)),
        ("joint_position", actions[:8, :7]),
    ):
        policy = resolve_policy(f"{address}?preset=droid&action_space={space}")
        policy.reset(0, "pick up mug")
        chunk = policy(seen)
        policy.close()
        assert requests[-1] == requests[0]
        assert np.allclose(chunk, np.column_stack([arm, np.sign(actions[:8, 7] - 0.5)]))


def test_a_served_policy_is_evaluated_from_workers(server, bare_scene):
    holding = server(
        lambda _, m: pack({"actions": np.tile([*unpack(m)["observation/joint_position"], 0], (8, 1))})
    )
    policies = [
        f"{server(reach)}?observations=state&horizon=1",
        f"{holding}?preset=droid&action_space=joint_position",
    ]
    results = evaluate(bare_scene, "reach", policies, 2, workers=2)
    assert [(row["successes"], row["trials"]) for row in results.rows()] == [(2, 2), (0, 2)]


@pytest.mark.parametrize(
    ("mishap", "kind", "reason"),
    [
        (lambda connection: connection.close(), "disconnected", "went away"),
        (lambda _: "Traceback:\n  ...\nKeyError: 'image'\n", "raised", "On the server: KeyError: 'image'"),
        (lambda _: None, "hung", "no answer"),
        (lambda _: pack({"action": [0]}), "bad_action", "has no actions"),
        (lambda _: pack({"actions": np.full((2, 7), np.nan)}), "bad_action", "NaN"),
    ],
)
def test_a_servers_mishap_costs_one_episode(server, bare_scene, mishap, kind, reason):
    mishaps = [mishap]
    address = server(lambda connection, m: mishaps.pop()(connection) if mishaps else reach(connection, m))
    first, second = evaluate(
        bare_scene, "reach", f"{address}?observations=state&horizon=1", 2, timeout=2
    ).episodes
    assert first.error.kind == kind and reason in first.error.reason
    assert second.success


def test_a_server_that_is_down_does_not_stop_the_others(bare_scene):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))  # It does not listen.
        results = evaluate(bare_scene, "reach", [f"ws://127.0.0.1:{bound.getsockname()[1]}", "expert"], 1)
    assert [episode.outcome for episode in results.episodes] == ["error", "success"]
    assert "Cannot reach" in results.errors()[0]


def test_the_droid_preset_must_be_told_the_action_space():
    with pytest.raises(InputError, match="action_space=joint_velocity"):
        resolve_policy("ws://127.0.0.1:1?preset=droid")
