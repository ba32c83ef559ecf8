import pytest

from tests.simbridge.training.runs import collect_demonstrations


@pytest.fixture(scope="session")
def reach_data(bare_scene, tmp_path_factory):
    """Three demonstrations, which are enough for tests in which nothing has to be learned."""
    folder = tmp_path_factory.mktemp("data") / "reach"
    return collect_demonstrations(bare_scene, folder, 3, ["state", "rgb_wrist"])
