import multiprocessing
import os
import signal
import subprocess
import sys

import psutil
import pytest
from gymnasium.error import ClosedEnvironmentError

from simbridge import InputError, make_vector_env
from tests.simbridge.episodes import STAY_OPEN
from tests.simbridge.processes import PATIENCE, alive, wait_until_gone
from tests.simbridge.scenes import Thing, block

pytestmark = pytest.mark.slow

# It loads PyTorch, has no guard on `__name__`, and never closes the environment.
SCRIPT = """
import multiprocessing, sys, torch, simbridge

envs = simbridge.make_vector_env(sys.argv[1], "reach", num_envs=2, workers=2, observations=["depth_fixed"])
envs.reset(seed=0)
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
while sys.argv[2] == "forever":
    envs.step(envs.action_space.sample())
"""


@pytest.fixture
def script(bare_scene, tmp_path):
    """Starts `SCRIPT`, and gives its process and its workers."""
    started = []

    def start(mode):
        (tmp_path / "train.py").write_text(SCRIPT)
        line = [sys.executable, tmp_path / "train.py", bare_scene.folder, mode]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell starts a background job with Ctrl-C ignored, and a child would inherit that.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        started.append(parent := subprocess.Popen(line, start_new_session=True, **pipes))
        signal.signal(signal.SIGINT, before)
        workers = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        assert len(workers) == 2, parent.stderr.read()
        return parent, workers

    yield start
    for parent in started:
        parent.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the processes' memory maps")
def test_workers_load_no_pytorch_and_end_when_their_parent_is_killed(script):
    def has_pytorch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    parent, workers = script("forever")
    assert has_pytorch(psutil.Process(parent.pid)) and not any(map(has_pytorch, workers))
    parent.kill()
    assert parent.communicate(timeout=PATIENCE)[1] == ""
    assert wait_until_gone(workers)


def test_ctrl_c_interrupts_the_parent_alone_and_leaves_no_worker(script):
    parent, workers = script("forever")
    os.killpg(parent.pid, signal.SIGINT)
    errors = parent.communicate(timeout=PATIENCE)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert not any(map(alive, workers))


def test_a_script_that_never_closes_it_still_exits(script):
    parent, _ = script("once")
    assert (parent.communicate(timeout=PATIENCE)[1], parent.returncode) == ("", 0)


def test_a_worker_that_dies_is_reported_and_the_rest_are_stopped(bare_scene):
    envs = make_vector_env(bare_scene, "reach", num_envs=2, workers=5)
    envs.reset(seed=0)
    victim, _ = multiprocessing.active_children()
    victim.kill()
    with pytest.raises(RuntimeError, match=f"Worker process {victim.pid} was killed"):
        envs.step([STAY_OPEN] * 2)
    assert not multiprocessing.active_children()
    with pytest.raises(ClosedEnvironmentError):
        envs.step([STAY_OPEN] * 2)


def test_a_workers_error_is_raised_in_the_parent(scene_of):
    scene = scene_of({"box": Thing(block(0.05, 0.05, 0.05))})
    envs = make_vector_env(scene, "reach", num_envs=1, workers=1)
    (scene.folder / scene.manifest.objects[0].collision).unlink()
    with pytest.raises(InputError, match="cannot read the meshes"):
        envs.reset()
    assert not multiprocessing.active_children()


def test_closing_dropping_and_a_refusal_leave_no_worker(bare_scene):
    envs = make_vector_env(bare_scene, "reach", num_envs=1, workers=1)
    (worker,) = multiprocessing.active_children()
    envs.close()
    assert worker.exitcode == 0
    make_vector_env(bare_scene, "reach", num_envs=1, workers=1)
    with pytest.raises(InputError, match="Unknown observation") as kept_with_its_frames:
        make_vector_env(bare_scene, "reach", num_envs=1, workers=1, observations=["rgb"])
    assert kept_with_its_frames and not multiprocessing.active_children()
