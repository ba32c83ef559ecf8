import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import simbridge
from simbridge.policies.learned.features import decode_actions, encode_actions
from simbridge.policies.learned.network import PolicyNetwork
from simbridge.policies.learned.policy import TrainedPolicy, write_policy
from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.robots.control_modes import ACTION_SPACES

OWN_STATE = {"joint_positions": [7], "gripper": [1], "tool_pose": [7]}
CAMERAS = {"rgb_wrist": [32, 32, 3], "depth_wrist": [32, 32], "points": [1024, 3]}

WITHOUT_THE_SIMULATOR = """
import sys
for name in ("pybullet", "pybullet_data", "open3d", "trimesh", "stable_baselines3", "cuda_kernels"):
    sys.modules[name] = None
import numpy as np, simbridge
print(simbridge.load_policy(sys.argv[1])(dict(np.load(sys.argv[2]))).tolist())
"""


def spec_of(space="tool_delta", inputs=CAMERAS, axes="tool"):
    size = 7 if space == "tool_delta" else 8
    bounds = {"action_names": ["a"] * size, "action_low": [-9] * size, "action_high": [9] * size}
    control = {"action_space": space, "control_rate": 10}
    return TrainedPolicySpec(
        inputs=OWN_STATE | inputs, chunk=4, played=2, axes=axes, widths=[16], **control, **bounds
    )


def observation(side=32):
    rng = np.random.default_rng(0)
    seen = {name: rng.random(shape) for name, shape in (OWN_STATE | CAMERAS | {"state": [17]}).items()}
    seen["tool_pose"][3:] /= np.linalg.norm(seen["tool_pose"][3:])
    seen["rgb_wrist"] = (255 * seen["rgb_wrist"]).astype(np.uint8)
    return seen | {name: seen[name].repeat(side // 32, 0).repeat(side // 32, 1) for name in list(CAMERAS)[:2]}


@pytest.fixture
def stored(tmp_path):
    torch.manual_seed(0)
    write_policy(tmp_path, spec := spec_of(), network := PolicyNetwork(spec))
    return TrainedPolicy(spec, network)


@pytest.mark.slow
def test_a_folder_acts_the_same_on_a_machine_without_the_simulator(stored, tmp_path):
    assert sorted(path.name for path in tmp_path.iterdir()) == ["policy.json", "weights.safetensors"]
    np.savez(tmp_path / "seen.npz", **observation())
    command = [sys.executable, "-c", WITHOUT_THE_SIMULATOR, tmp_path, tmp_path / "seen.npz"]
    actions = np.array(json.loads(subprocess.check_output(command)))
    assert actions.shape == (2, 7) and actions == pytest.approx(stored(observation()), abs=1e-6)


def test_a_larger_and_wider_frame_is_cropped_and_shrunk(stored):
    seen = observation(side=128)
    seen["rgb_wrist"] = np.pad(seen["rgb_wrist"], ((0, 0), (20, 20), (0, 0)))
    assert stored(seen) == pytest.approx(stored(observation()), abs=1e-6)
    assert stored(seen | {"rgb_wrist": 255 - seen["rgb_wrist"]}) != pytest.approx(stored(seen), abs=1e-4)


@pytest.mark.parametrize("axes", ["base", "tool", "goal"])
@pytest.mark.parametrize("space", ACTION_SPACES)
def test_moves_give_the_actions_back(space, axes):
    spec, seen = (
        spec_of(space, {"state": [17]}, axes),
        {name: rows[None] for name, rows in observation().items()},
    )
    actions = np.random.default_rng(1).uniform(0.1, 1, (1, 4, len(spec.action_names)))
    if space == "tool_pose":
        actions[0, :, 3:7] = Rotation.from_quat(actions[0, :, 3:7]).as_quat()
    assert decode_actions(spec, seen, encode_actions(spec, seen, actions)) == pytest.approx(actions, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rgb_wrist", np.zeros((3, 32, 32), np.uint8), r"shape \(3, 32, 32\)"),
        ("rgb_wrist", np.zeros((32, 32, 3)), "uint8"),
        ("depth_wrist", np.zeros((32, 32), np.uint16), "meters"),
        ("tool_pose", np.zeros(7), "unit xyzw"),
        ("gripper", [np.nan], "NaN"),
        ("points", None, "has no 'points'"),
    ],
)
def test_a_wrong_observation_is_refused(stored, name, value, message):
    with pytest.raises(simbridge.InputError, match=message):
        stored({key: each for key, each in (observation() | {name: value}).items() if each is not None})


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("policy.json", lambda text: text.replace(b'"format_version": 1', b'"format_version": 2'), "upgrade"),
        ("policy.json", lambda text: text[:50], r"policy\.json is damaged"),
        (
            "policy.json",
            lambda text: text.replace(b'"played": 2', b'"played": 5'),
            "played is more than chunk",
        ),
        ("policy.json", lambda text: text.replace(b'"chunk": 4', b'"chunk": 5'), "another policy's"),
        ("weights.safetensors", lambda data: data[:-9], r"weights\.safetensors is missing, damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused_by_name(stored, tmp_path, file, change, message):
    (tmp_path / file).write_bytes(change((tmp_path / file).read_bytes()))
    with pytest.raises(simbridge.InputError, match=message):
        simbridge.load_policy(tmp_path)
