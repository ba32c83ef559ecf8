import os
import shutil
from pathlib import Path

import pytest

from reconstruct.runtime.process import reduce_garbage_collection

reduce_garbage_collection()

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Side by side, the tests and the commands that they start keep to their share of the cores.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // int(workers)))


def pytest_collection_modifyitems(items):
    """The quickest files come last, so that no core waits long for the other at the end."""
    items.sort(key=lambda item: item.nodeid.startswith(("tests/reconstruct/scans/", "tests/released/")))


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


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
