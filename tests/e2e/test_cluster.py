import json
import shutil

import pytest

from simbridge import load_scene
from tests.e2e.local_cluster import Cluster, kill
from tests.reconstruct.scans.writers import Capture, frame_files
from tests.released.samples import SAMPLES
from tests.simbridge.cli import commands
from tests.simbridge.processes import wait_until

# In an episode on the node with the GPU, it waits for as long as the test keeps a file there.
POLICY = """
import os, pathlib, time, zlib
import numpy as np
from helpers.moves import HORIZON

def looking(observation):
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "0" and (trap := pathlib.Path({trap!r})).exists():
        trap.write_text(os.environ["OMP_NUM_THREADS"])
        time.sleep(600)
    seed = zlib.crc32(observation["rgb_wrist"].tobytes())
    return np.random.default_rng(seed).uniform(-0.3, 0.3, (HORIZON, 7))

looking.observations, looking.image_size = ["rgb_wrist"], 32

def crashing(observation):
    return os._exit(3) if len(observation["state"]) == 10 else np.zeros((60, 7))

crashing.observations = ["state"]
"""
EVAL = "eval table bare --task reach --episodes 2 --horizon 2 --videos 0 --real-starts 0 --randomize"
EVAL += " --policy expert --policy mine.py:looking --policy learned"


@pytest.fixture(scope="module")
def home(table_scene, bare_scene, tmp_path_factory):
    """The user's folder of scenes and policies, which no node can see."""
    home = tmp_path_factory.mktemp("cluster") / "home"
    for name, folder in {
        "table": table_scene.folder,
        "bare": bare_scene.folder,
        "learned": SAMPLES / "policy",
    }.items():
        shutil.copytree(folder, home / name)
    (home / "mine.py").write_text(POLICY.format(trap=str(home.parent / "trap")))
    (home / "helpers").mkdir()
    (home / "helpers" / "moves.py").write_text("HORIZON = 15")
    return home


@pytest.fixture(scope="module")
def cluster(home):
    with Cluster(hidden=home) as cluster:
        refused = cluster.run(*EVAL.split(), "--ray", "-o", "none", cwd=home)
        assert refused.returncode == 2 and "No Ray cluster answers" in refused.stderr
        cluster.add_head("--num-cpus=1", "--num-gpus=0")
        cluster.second = cluster.add_worker_node("--num-cpus=1", "--num-gpus=1")
        yield cluster


def test_scans_are_built_on_both_nodes_if_those_see_them(cluster, home):
    for name in "ab":
        frame_files(home.parent / "scans" / name, capture=Capture(count=2))
    line = "build", home.parent / "scans", "--quality=draft", "--segmenter=geometry", "--ray", "-o"
    unseen = cluster.run(*line, "scenes", cwd=home)
    assert unseen.returncode == 2 and "does not see" in unseen.stderr
    done = cluster.run(*line, home.parent / "scenes", cwd=home)
    assert done.returncode == 0 and "2 workers on 2 of 2 nodes" in done.stderr, done.stderr
    assert [load_scene(home.parent / "scenes" / name).manifest.built_from.scan_name for name in "ab"] == [
        "a",
        "b",
    ]


def test_a_wrong_token_is_refused(cluster, home, monkeypatch):
    monkeypatch.setitem(cluster.environment, "RAY_AUTH_TOKEN", "0" * 64)
    refused = cluster.run("collect", "bare", "--task=reach", "--episodes=1", "--ray", "-o", "no", cwd=home)
    assert refused.returncode == 2 and "token" in refused.stderr.splitlines()[-1], refused.stderr


def test_a_data_set_is_the_same_from_a_cluster(cluster, home):
    line = "collect", "bare", "--task=reach", "--episodes=3", "--image-size=16", "--lossless", "-o"
    assert cluster.run(*line, "there", "--ray", cwd=home).returncode == 0
    assert commands.run(*line, "here", "--workers=1", cwd=home).returncode == 0
    there, here = (next((home / name / "data").rglob("*.parquet")).read_bytes() for name in ("there", "here"))
    assert there == here
    assert not list(cluster.temp.glob("simbridge-staging-*"))


def test_diagnose_runs_on_a_cluster(cluster, home):
    line = "diagnose bare --task reach --policy expert --episodes 2 --horizon 0.2 --ray -o why"
    done = cluster.run(*line.split(), cwd=home)
    assert done.returncode == 0 and "Ray: 2 workers" in done.stderr, done.stderr
    assert len(json.loads((home / "why" / "diagnosis.json").read_text())["sources"]) == 3


def test_episodes_are_the_same_on_one_worker_on_two_and_on_a_cluster_that_loses_a_node(cluster, home):
    line = [*EVAL.split(), "--policy", "mine:crashing"]
    for workers in "12":
        done = commands.run(*line, "--workers", workers, "-o", workers, cwd=home)
        assert done.returncode == 0, done.stderr
    (trap := home.parent / "trap").touch()
    with cluster.start(*line, "--ray", "-o", "ray", cwd=home) as process:
        assert wait_until(lambda: trap.read_text() == "1" or process.poll() is not None)
        scenes = [path.parts[-4::2] for path in cluster.temp.glob("simbridge-staging-*/*/*/scene.json")]
        kill(cluster.second)
        trap.unlink()
        stderr = process.communicate()[1]
    assert process.returncode == 0 and "lost with its node. Its job is run again" in stderr, stderr
    assert scenes and len(scenes) == len(set(scenes))
    one, two, ray = ((home / name / "episodes.csv").read_text() for name in ("1", "2", "ray"))
    assert one == two == ray and one.count("crashed") == 2
    for replay in (home / "1" / "replays").iterdir():
        assert replay.read_bytes() == (home / "ray" / "replays" / replay.name).read_bytes()
