from contextlib import ExitStack, closing

import pytest

from simbridge import load_scene, make_env
from tests.simbridge.scenes import boards, tabletop, write_scene


@pytest.fixture(scope="session")
def table_scene(tmp_path_factory):
    """A box, a can, a cup and a slab that is too wide to grasp. It has no robot and no cameras."""
    return load_scene(write_scene(tmp_path_factory.mktemp("scenes") / "table", tabletop()), "cpu")


@pytest.fixture(scope="session")
def boards_scene(tmp_path_factory):
    return load_scene(write_scene(tmp_path_factory.mktemp("scenes") / "boards", boards()), "cpu")


@pytest.fixture(scope="session")
def bare_scene(tmp_path_factory):
    return load_scene(write_scene(tmp_path_factory.mktemp("scenes") / "bare", {}), "cpu")


@pytest.fixture
def scene_of(tmp_path):
    """Takes the arguments of `write_scene` after the folder."""
    return lambda *things, **options: load_scene(write_scene(tmp_path / "scene", *things, **options), "cpu")


@pytest.fixture
def open_env():
    """`make_env`, for environments that are closed when the test ends."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(closing(make_env(*arguments, **options)))
