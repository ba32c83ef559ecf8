import os
import shutil
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path

import pytest

from reconstruct.runtime.process import reduce_garbage_collection

reduce_garbage_collection()

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Side by side, the tests and the commands that they start keep to their share of the cores.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // int(workers)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the end-to-end tests as slow, and start them first, so that no core waits long at the end."""
    for item in items:
        if item.nodeid.startswith("tests/e2e/"):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not item.nodeid.startswith("tests/e2e/"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not import_module("torch").cuda.is_available():
        pytest.skip("no GPU")


def load_on_cpu(folder):
    from simbridge import load_scene  # The kernels' tests also run on hosts that cannot import simbridge.

    return load_scene(folder, "cpu")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans and published tables, which is not part of the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data (../shared/data) is not here")
    return SHARED_DATA


@pytest.fixture
def tab():
    """A page in a real browser, which may load nothing but files and pages of this machine."""
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "There is no browser. `scripts/setup --for-tests` installs one."
    flags = ["--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        page = browser.new_page(viewport={"width": 900, "height": 600})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


@pytest.fixture(scope="session")
def scenes():
    """Imported only for the tests that use it, so that the others run without trimesh and PyBullet."""
    return import_module("tests.simbridge.scenes")


@pytest.fixture(scope="session")
def table_scene(scenes, tmp_path_factory):
    """A box, a can, a cup and a slab that is too wide to grasp. It has no robot and no cameras."""
    return load_on_cpu(scenes.write_scene(tmp_path_factory.mktemp("scenes") / "table", scenes.tabletop()))


@pytest.fixture(scope="session")
def boards_scene(scenes, tmp_path_factory):
    return load_on_cpu(scenes.write_scene(tmp_path_factory.mktemp("scenes") / "boards", scenes.boards()))


@pytest.fixture(scope="session")
def bare_scene(scenes, tmp_path_factory):
    return load_on_cpu(scenes.write_scene(tmp_path_factory.mktemp("scenes") / "bare", {}))


@pytest.fixture
def scene_of(scenes, tmp_path):
    """Takes the arguments of `write_scene` after the folder."""
    return lambda *things, **options: load_on_cpu(scenes.write_scene(tmp_path / "scene", *things, **options))


@pytest.fixture
def open_env():
    """`make_env`, for environments that are closed when the test ends."""
    from simbridge import make_env

    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(closing(make_env(*arguments, **options)))
