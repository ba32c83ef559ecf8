import pytest
import torch

import simbridge
from simbridge.datasets.collecting import CollectionConfig, collect


@pytest.fixture(autouse=True)
def one_thread():
    """Small networks are no quicker on more, and their results then do not depend on the machine's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def reaching(bare_scene, tmp_path_factory):
    """A data set of the expert's, with every kind of observation."""
    observations = ["state", "rgb_wrist", "rgb_fixed", "depth_wrist", "points"]
    env = simbridge.make_env(
        bare_scene, "reach", observations=observations, image_size=32, control_rate=5, horizon=4
    )
    collect(
        env,
        folder := tmp_path_factory.mktemp("data") / "reaching",
        60,
        CollectionConfig(noise=0.4),
        workers=1,
    )
    return folder
