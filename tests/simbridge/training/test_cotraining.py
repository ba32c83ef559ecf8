import numpy as np
import pytest

import simbridge
from simbridge.datasets.layout import Feature
from simbridge.datasets.reader import read_dataset
from simbridge.datasets.writer import DatasetWriter
from tests.simbridge.datasets.lerobot_itself import write_with_lerobot
from tests.simbridge.training.runs import trained

STATE, TOP = "observation.state", "observation.images.top"
RENAMES = {TOP: "observation.images.wrist"}


def standing_in(reaching, count):
    """Generated episodes in the shape of a real robot's: its own key for a camera, and no tool pose."""
    keys = {STATE: STATE, "action": "action", **RENAMES}
    episodes = list(read_dataset(reaching).episodes(list(keys.values())))[:count]
    return [{own: episode[ours] for own, ours in keys.items()} for episode in episodes]


def test_a_data_set_that_lerobot_wrote_teaches_what_simulation_lacks(
    bare_scene, reaching, tmp_path, open_env
):
    """Its camera has green and red exchanged, so a policy from simulation alone cannot find the ball."""
    episodes = [each | {TOP: each[TOP][..., [1, 0, 2]]} for each in standing_in(reaching, 40)]
    features = {
        STATE: {"dtype": "float32", "shape": [8], "names": None},
        "action": {"dtype": "float32", "shape": [7], "names": None},
        TOP: {"dtype": "image", "shape": [32, 32, 3], "names": ["height", "width", "channels"]},
    }
    write_with_lerobot(tmp_path / "real", 5, features, episodes, episodes_in_a_file=20)
    plan = {"data": (reaching,), "observations": ("rgb_wrist",), "steps": 600}
    real = {
        "real": (tmp_path / "real",),
        "real_share": 0.5,
        "renames": RENAMES,
        "real_action_space": "tool_delta",
    }

    def in_that_world(folder):
        policy = simbridge.load_policy(folder)

        def act(seen):
            return policy(seen | {"rgb_wrist": seen["rgb_wrist"][..., [1, 0, 2]]})

        vars(act).update(observations=["rgb_wrist"], control_rate=5, image_size=32)
        return simbridge.evaluate(bare_scene, "reach", act, 10, horizon=4).rows()[0]["mean_progress"]

    alone, mixed = (
        trained(bare_scene, tmp_path / "alone", **plan),
        trained(bare_scene, tmp_path / "mixed", **plan, **real),
    )
    assert in_that_world(mixed) > in_that_world(alone) + 0.2


def test_every_mismatch_is_named_before_anything_is_written(bare_scene, reaching, tmp_path):
    (episode,) = standing_in(reaching, 1)
    episode |= {STATE: np.degrees(episode[STATE]), "action": episode["action"][:, :6]}
    features = {
        STATE: Feature("float32", (8,)),
        "action": Feature("float32", (6,)),
        TOP: Feature("video", (32, 32, 3)),
    }
    with DatasetWriter(tmp_path / "real", 30, features, "arm", {}) as writer:
        writer.add(episode, "reach", {})
    for ours in (tmp_path / "real" / "meta").glob("simbridge*"):
        ours.unlink()
    with pytest.raises(simbridge.InputError) as refusal:
        plan = {
            "data": (reaching,),
            "real": (tmp_path / "real",),
            "renames": {"side": "observation.images.fixed"},
        }
        trained(bare_scene, tmp_path / "policy", observations=("rgb_wrist",), **plan)
    for words in [
        "rate is 30 Hz, and the policy's is 5",
        f"no observation.images.wrist (unused: {TOP}). Give --rename",
        "action is 6 float32, and the policy's is 7 float32 (dx,",
        "give --real-action-space tool_delta",
        f"in {STATE}, panda_joint",
        "--rename names side",
    ]:
        assert words in str(refusal.value)
    assert not (tmp_path / "policy").exists()


def test_a_data_set_in_another_action_space_is_refused(bare_scene, reaching, tmp_path):
    with pytest.raises(
        simbridge.InputError, match="its actions are tool_delta, and the policy's are tool_pose"
    ):
        trained(bare_scene, tmp_path / "policy", data=(reaching,), action_space="tool_pose")
