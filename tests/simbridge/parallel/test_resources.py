import os
from contextlib import closing
from functools import partial

import pytest

from reconstruct.core.errors import InputError
from simbridge.parallel.pool import ProcessPool, WorkerDiedError
from simbridge.parallel.ray_pool import plan_actors
from simbridge.parallel.resources import BUILD_RESOURCES, ROLLOUT_RESOURCES, plan_local_workers
from simbridge.parallel.scheduler import JobGroup, Scheduler, WorkerSetup
from simbridge.rollout.pool import RolloutPool
from tests.simbridge.evaluation.sample_policies import PointCloudPolicy


def show_gpus(monkeypatch, *gpus):
    monkeypatch.setattr(
        "simbridge.parallel.resources.list_usable_gpus", lambda device: [] if device == "cpu" else list(gpus)
    )


def test_workers_share_the_cores_and_take_turns_at_the_visible_gpus(monkeypatch):
    monkeypatch.setattr("simbridge.parallel.resources.count_usable_cores", lambda: 8)
    show_gpus(monkeypatch, "3", "5")
    shares = plan_local_workers(3, ROLLOUT_RESOURCES)
    assert [share["OMP_NUM_THREADS"] for share in shares] == ["2", "3", "3"]
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares] == ["3", "5", "3"]
    assert (
        len(plan_local_workers(9, BUILD_RESOURCES)),
        len(plan_local_workers(9, BUILD_RESOURCES, "cpu")),
    ) == (4, 9)


@pytest.mark.parametrize(
    ("policy", "renders", "count"), [("expert", False, 32), ("expert", True, 8), (PointCloudPolicy, False, 8)]
)
def test_a_gpu_limits_the_workers_only_if_they_use_it(monkeypatch, policy, renders, count):
    show_gpus(monkeypatch, "0")
    with closing(RolloutPool({"mine": policy}, 1, renders=renders)) as pool:
        assert len(plan_local_workers(32, pool.resources)) == count


def test_a_killed_workers_job_is_run_again_by_one_that_is_set_up_again(tmp_path):
    mark = tmp_path / "killed once"
    once = (
        f"import os\nif not os.path.exists({str(mark)!r}): open({str(mark)!r}, 'w'); os.kill(os.getpid(), 9)"
    )
    calls = {
        "once": partial(exec, once),
        "always": partial(exec, "import os; os.kill(os.getpid(), 9)"),
        "set up": partial(eval, "word, __import__('os').environ['SHARE']"),
    }
    with closing(ProcessPool(dict, [{"SHARE": "mine"}], runs_user_code=False)) as pool:
        results = dict(
            Scheduler(pool).run([JobGroup((WorkerSetup(partial(exec, "word = 7")),), iter(calls.items()))])
        )
    assert (results["once"], results["set up"]) == (None, (7, "mine")) and "SHARE" not in os.environ
    assert isinstance(results["always"], WorkerDiedError)


def test_no_node_is_asked_for_more_cores_or_gpus_than_it_has():
    nodes = {
        "plain": {"CPU": 16.0},
        "small": {"CPU": 16.0, "memory": 6e9},
        "gpu": {"CPU": 24.0, "GPU": 2.0},
        "head": {},
    }
    for needs, counts in ((ROLLOUT_RESOURCES, [16, 6, 16]), (BUILD_RESOURCES, [4, 2, 4])):
        requests = plan_actors(nodes, None, needs, "auto")
        for (node, has), count in zip(nodes.items(), counts, strict=False):
            own = [each for each in requests if each.node == node]
            assert len(own) == count and sum(each.cores for each in own) <= has["CPU"]
            assert sum(each.gpus for each in own) == has.get("GPU", 0)
    assert {each.node for each in plan_actors(nodes, None, BUILD_RESOURCES, "cuda")} == {"gpu"}
    assert not any(each.gpus for each in plan_actors(nodes, None, BUILD_RESOURCES, "cpu"))
    assert [each.node for each in plan_actors(nodes, 3, ROLLOUT_RESOURCES, "auto")] == [
        "plain",
        "small",
        "gpu",
    ]
    with pytest.raises(InputError, match="has a GPU"):
        plan_actors({"plain": nodes["plain"]}, None, BUILD_RESOURCES, "cuda")
