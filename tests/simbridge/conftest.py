from contextlib import ExitStack, closing
from importlib import import_module

import pytest

import simbridge
from simbridge import load_scene


@pytest.fixture(scope="session")
def scenes():
    """Imported only for the tests that use it, so that the others run without trimesh and PyBullet."""
    return import_module("tests.simbridge.scenes")


@pytest.fixture(scope="session")
def table_scene(scenes, tmp_path_factory):
    """A box, a can, a cup and a slab that is too wide to grasp. It has no robot and no cameras."""
    return load_scene(
        scenes.write_scene(tmp_path_factory.mktemp("scenes") / "table", scenes.tabletop()), "cpu"
    )


@pytest.fixture(scope="session")
def boards_scene(scenes, tmp_path_factory):
    return load_scene(
        scenes.write_scene(tmp_path_factory.mktemp("scenes") / "boards", scenes.boards()), "cpu"
    )


@pytest.fixture(scope="session")
def bare_scene(scenes, tmp_path_factory):
    return load_scene(scenes.write_scene(tmp_path_factory.mktemp("scenes") / "bare", {}), "cpu")


@pytest.fixture
def scene_of(scenes, tmp_path):
    """Takes the arguments of `write_scene` after the folder."""
    return lambda *things, **options: load_scene(
        scenes.write_scene(tmp_path / "scene", *things, **options), "cpu"
    )


@pytest.fixture
def open_env():
    """`make_env`, for environments that are closed when the test ends."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            closing(simbridge.make_env(*arguments, **options))
        )
