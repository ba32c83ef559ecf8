"""Images of a given width and height, and joint velocities, from `collect` through `train` to `evaluate`."""

import pytest
import typer

import simbridge
from simbridge import InputError
from simbridge.cli.main import app
from simbridge.datasets.reader import read_dataset
from simbridge.policies.options import infer_image_size

COLLECT = ["--task=reach", "--horizon=0.2", "--keep-failures", "--workers=1"]
OBSERVATIONS = ["--observation=rgb_fixed", "--observation=joint_velocities"]


def run(*words):
    typer.main.get_command(app).main([str(word) for word in words], standalone_mode=False)


def test_a_wide_data_set_trains_a_policy_that_asks_for_wide_images(bare_scene, tmp_path):
    data, folder = tmp_path / "data", tmp_path / "policy"
    for count in (1, 2):  # The second run resumes the first.
        run(
            "collect",
            bare_scene.folder,
            *COLLECT,
            *OBSERVATIONS,
            "--image-size=96x55",
            "--episodes",
            count,
            "-o",
            data,
        )
    features = read_dataset(data).features
    assert features["observation.images.fixed"].shape == (55, 96, 3)
    assert features["observation.joint_velocities"].shape == (7,)
    short_run = ["--task=reach", "--steps=2", "--evaluations=0", "--workers=1", "--image-size=64x36"]
    run("train", bare_scene.folder, *short_run, *OBSERVATIONS, "--data", data, "-o", folder)
    policy = simbridge.load_policy(folder)
    assert policy.image_size == (96, 55) and "joint_velocities" in policy.observations
    (row,) = simbridge.evaluate(bare_scene, "reach", {"wide": policy}, 1, horizon=0.2).rows()
    assert row["policy_errors"] == 0


@pytest.mark.parametrize("command", [["collect", *COLLECT, "--episodes=1"], ["train", "--task=reach"]])
def test_segmentation_is_refused_before_anything_is_written(bare_scene, tmp_path, command):
    with pytest.raises(InputError, match=r"cannot (store|take) segmentation_fixed"):
        run(*command, bare_scene.folder, "--observation=segmentation_fixed", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_is_shown_images_of_its_own_width_and_height():
    assert infer_image_size({"rgb_fixed": (1, 3, 36, 64), "depth_wrist": (36, 64), "state": (9,)}) == (64, 36)
    assert infer_image_size({"rgb_fixed": (48, 64, 3), "rgb_wrist": (64, 64, 3)}) == 64
