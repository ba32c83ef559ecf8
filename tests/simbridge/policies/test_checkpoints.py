import base64
import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.wrappers import FlattenObservation
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from simbridge import InputError, evaluate
from simbridge.policies.names import parse_policy_arguments
from simbridge.policies.runner import PolicyRunner

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class ByArgument(torch.nn.Module):
    def forward(self, tool_pose, state):
        move = ((state[:, :3] - tool_pose[:, :3]) / 0.03).clamp(-1, 1)
        return torch.cat([move, torch.zeros(1, 4)], dim=1)


class ByKey(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = ByArgument()

    def forward(self, seen: dict[str, torch.Tensor]):
        return {"action": self.inner(seen["tool_pose"], seen["state"])[:, None].repeat(1, 2, 1) / 2}


class Flat(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = ByArgument()

    def forward(self, x):
        return self.inner(x[:, :7], x[:, 7:])


class Looking(torch.nn.Module):
    def forward(self, rgb_wrist):
        return rgb_wrist.mean(dim=(2, 3)).repeat(1, 3)[:, :7]


def first_action(env, source):
    runner = PolicyRunner("mine", str(source))
    env.set_interface(runner.interface)
    observation, _ = env.reset(seed=0)
    return observation, next(runner.iterate_actions(env, 0))


@pytest.mark.slow
def test_torchscript_and_exported_programs_find_their_inputs_and_succeed(bare_scene, tmp_path):
    pose, state = torch.zeros(1, 7), torch.zeros(1, 10)
    examples = {
        ByArgument: (pose, state),
        ByKey: ({"tool_pose": pose, "state": state},),
        Flat: (torch.zeros(1, 17),),
    }
    sources = []
    for kind, example in examples.items():
        stem, options = (
            tmp_path / kind.__name__,
            "?trust_code=true" + "&observations=tool_pose,state" * (kind is Flat),
        )
        torch.jit.script(kind()).save(f"{stem}.pt")
        torch.export.save(torch.export.export(kind(), example), f"{stem}.pt2")
        sources += [f"{stem}.pt{options}", f"{stem}.pt2{options}"]
    results = evaluate(bare_scene, "reach", sources, 1)
    assert results.errors() == [] and [row["successes"] for row in results.rows()] == [1] * 6


@pytest.mark.slow
def test_an_exported_program_gets_images_in_its_own_size_and_layout(table_scene, open_env, tmp_path):
    path = tmp_path / "looking.pt2"
    torch.export.save(torch.export.export(Looking(), (torch.zeros(1, 3, 32, 32),)), path)
    with pytest.raises(InputError, match=r"images=float_chw"):
        PolicyRunner("mine", f"{path}?trust_code=true")
    seen, action = first_action(open_env(table_scene, "reach"), f"{path}?images=float_chw&trust_code=true")
    assert seen["rgb_wrist"].shape == (32, 32, 3)
    assert action[:3] == pytest.approx(seen["rgb_wrist"].mean(axis=(0, 1)) / 255, abs=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "observations", "settings"),
    [
        ("PPO", ["state", "rgb_fixed"], {"use_sde": True}),
        ("SAC", ["state"], {"buffer_size": 10, "policy_kwargs": {"activation_fn": torch.nn.ELU}}),
        ("TD3", [], {"buffer_size": 10}),
    ],
)
def test_a_checkpoint_acts_as_its_model_did(
    bare_scene, open_env, tmp_path, algorithm, observations, settings
):
    env = open_env(bare_scene, "reach", observations=observations, image_size=48)
    model = getattr(stable_baselines3, algorithm)("MultiInputPolicy", env, seed=0, **settings)
    model.save(tmp_path / "model.zip")
    seen, action = first_action(env, tmp_path / "model.zip")
    assert action.any() and action == pytest.approx(model.predict(seen, deterministic=True)[0])


def test_a_checkpoint_for_flattened_and_normalised_observations(bare_scene, open_env, tmp_path):
    env = open_env(bare_scene, "reach", observations=["state"])
    flat = FlattenObservation(env)
    scaled = VecNormalize(DummyVecEnv([lambda: flat]))
    model = stable_baselines3.A2C("MlpPolicy", scaled, seed=0).learn(10)
    model.save(tmp_path / "model.zip")
    scaled.save(tmp_path / "scale.pkl")
    seen, action = first_action(env, f"{tmp_path}/model.zip?normalize={tmp_path}/scale.pkl")
    expected = model.predict(scaled.normalize_obs(flat.observation(seen)), deterministic=True)[0]
    assert np.allclose(action, expected)


class Payload:
    """Unpickling it creates a folder."""

    def __init__(self, mark):
        self.mark = str(mark)

    def __reduce__(self):
        return os.makedirs, (self.mark, 0o777, True)


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(name, content))


def test_a_checkpoints_pickles_run_only_with_consent(bare_scene, open_env, tmp_path):
    mark, path = tmp_path / "ran", tmp_path / "model.zip"
    model = stable_baselines3.A2C("MultiInputPolicy", open_env(bare_scene, "reach"), seed=0)
    payload = pickle.dumps(Payload(mark))

    def save_with_payload_in(key):
        entry = {key: {":serialized:": base64.b64encode(payload).decode()}}
        model.save(path)
        rewrite(path, lambda name, old: json.dumps(json.loads(old) | entry) if name == "data" else old)

    save_with_payload_in("lr_schedule")
    assert PolicyRunner("mine", path).fingerprint.is_complete
    (tmp_path / "scale.pkl").write_bytes(payload)
    with pytest.raises(InputError, match=r"would run os\.makedirs.*&trust_code=true"):
        PolicyRunner("mine", f"{path}?normalize={tmp_path}/scale.pkl")
    save_with_payload_in("use_sde")
    with pytest.raises(InputError, match=r"\?trust_code=true"):
        PolicyRunner("mine", path)
    assert not mark.exists()
    assert not PolicyRunner("mine", f"{path}?trust_code=true").fingerprint.is_complete
    assert mark.exists()


@pytest.mark.slow
def test_a_program_is_loaded_only_with_consent_which_is_no_part_of_its_name(tmp_path):
    mark, exported, saved = tmp_path / "ran", tmp_path / "model.pt2", io.BytesIO()
    torch.export.save(torch.export.export(ByArgument(), (torch.zeros(1, 7), torch.zeros(1, 10))), exported)
    torch.save(Payload(mark), saved)
    rewrite(exported, lambda name, old: saved.getvalue() if "sample_inputs" in name else old)
    torch.jit.script(ByArgument()).save(tmp_path / "model.pt")
    for path in (exported, tmp_path / "model.pt"):
        with pytest.raises(InputError, match="trust_code=true"):
            PolicyRunner("mine", path)
    assert not mark.exists()
    assert list(parse_policy_arguments(["model.pt?trust_code=true"])) == ["model.pt"]


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = torch.nn.Linear(7, 7), torch.full((7,), 0.5)

    def forward(self, tool_pose):
        return self.layer(tool_pose) * self.gain + torch.ones(7, device=tool_pose.device) / 10


@pytest.mark.slow
def test_a_program_that_was_exported_on_a_gpu_runs_on_the_cpu(bare_scene, open_env, tmp_path):
    torch.manual_seed(0)
    network, path = Weighted(), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(network, (torch.zeros(1, 7),)), path)
    cpu, cuda = b'{"type": "cpu", "index": null}', b'{"type": "cuda", "index": 0}'

    def as_from_gpu(name, content):
        if "sample_inputs" in name:
            inner = io.BytesIO(content)
            rewrite(inner, lambda _, old: old.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0"))
            return inner.getvalue()
        return content.replace(cpu, cuda)

    rewrite(path, as_from_gpu)
    assert cuda in path.read_bytes() and b"cuda:0" in path.read_bytes()
    seen, action = first_action(open_env(bare_scene, "reach"), f"{path}?trust_code=true")
    assert action == pytest.approx(network(torch.tensor(seen["tool_pose"])).detach().numpy(), abs=1e-6)


def test_a_checkpoints_fingerprint_changes_with_its_weights(tmp_path):
    fingerprints = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        torch.jit.script(Weighted()).save(tmp_path / "model.pt")
        fingerprints.append(PolicyRunner("mine", f"{tmp_path}/model.pt?trust_code=true").fingerprint)
    assert fingerprints[0].is_complete and fingerprints[0].digest != fingerprints[1].digest


def test_files_and_options_that_make_no_policy_are_refused(tmp_path):
    torch.save({"weight": torch.zeros(3)}, tmp_path / "weights.pt")
    torch.jit.script(ByArgument()).save(tmp_path / "good.pt")
    for source, message in {
        "weights.pt": "Weights alone need their code",
        "good.pt?control_rte=10": "Did you mean 'control_rate'",
        "good.pt?image_size=big&trust_code=true": "image_size is 'big'",
        "absent.pt": "Unknown policy",
    }.items():
        with pytest.raises(InputError, match=message):
            PolicyRunner("mine", f"{tmp_path}/{source}")
