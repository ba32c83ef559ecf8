import os
from contextlib import closing
from functools import partial

import pytest

from simbridge.parallel.pool import ProcessPool, WorkerDiedError
from simbridge.parallel.resources import BUILD_RESOURCES, ROLLOUT_RESOURCES, plan_local_workers
from simbridge.parallel.scheduler import JobGroup, Scheduler, WorkerSetup
from simbridge.rollout.pool import RolloutPool
from tests.simbridge.evaluation.watchers import Glancing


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
    ("policy", "renders", "count"), [("expert", False, 32), ("expert", True, 8), (Glancing, False, 8)]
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
        "briefed": partial(eval, "word, __import__('os').environ['SHARE']"),
    }
    with closing(ProcessPool(dict, [{"SHARE": "mine"}], runs_user_code=False)) as pool:
        results = dict(
            Scheduler(pool).run([JobGroup((WorkerSetup(partial(exec, "word = 7")),), iter(calls.items()))])
        )
    assert (results["once"], results["briefed"]) == (None, (7, "mine")) and "SHARE" not in os.environ
    assert isinstance(results["always"], WorkerDiedError)
