"""Deciding whether a GPU may be used. The driver is a compiled stand-in, and the child processes are real."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from cuda_kernels.checks import CHECKS
from cuda_kernels.gpus import child, verification
from cuda_kernels.gpus import driver as drivers
from cuda_kernels.gpus.driver import Driver, Gpu, query_driver
from cuda_kernels.gpus.toolchain import Toolchain, find_incompatibility, read_toolchain
from cuda_kernels.gpus.verification import compute_key, verify_gpu
from tests.cuda_kernels.stand_ins import build_driver

A100 = Gpu(0, "A100", "00" * 16, (8, 0), 40_000_000_000)
DRIVER_13 = Driver("580.65.06", (13, 0), (A100,))
DRIVER_12 = Driver("535.183.01", (12, 2), (A100,))
CUDA_13 = Toolchain("2.13.0", (13, 0), "1.3.1", (13, 5), (13, 0), ((7, 5), (8, 0), (12, 0), (12, 1)))
CUDA_12 = Toolchain("2.9.1", (12, 8), "1.3.1", (12, 9), (12, 8), ((7, 0), (7, 5), (8, 0), (12, 0)))

# It takes the place of the checks in the child process, which spares loading PyTorch there.
SCRIPTED_CHECKS = """
import os, signal, time
def report_checks(device):
    for name in {names}:
        result = dict(name=name, passed=True, summary="right")
        if name == "carving":
            {at_carving}
        yield result
"""


@pytest.fixture
def script_checks(tmp_path, monkeypatch):
    """Give the statement that the child runs in the last check."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(verification, "read_toolchain", lambda: CUDA_13)
    monkeypatch.setattr(
        verification,
        "run_in_child",
        lambda _, *rest, **options: child.run_in_child("scripted", *rest, **options),
    )

    def script(at_carving="pass"):
        (tmp_path / "scripted.py").write_text(
            SCRIPTED_CHECKS.format(names=list(CHECKS), at_carving=at_carving)
        )

    return script


def test_workers_that_start_together_check_a_gpu_once(script_checks):
    script_checks()
    starts = []

    def verify(index):
        return verify_gpu(DRIVER_13, replace(A100, index=index), on_start=lambda: starts.append(index))

    with ThreadPoolExecutor(3) as pool:
        verdicts = list(pool.map(verify, range(3)))
    assert [(verdict.obstacle, len(verdict.results)) for verdict in verdicts] == [(None, len(CHECKS))] * 3
    assert len(starts) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "cause", "is_stored"),
    [
        ("result.update(passed=False, summary='WRONG')", "WRONG", True),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "killed (Segmentation fault)", True),
        ("raise SystemExit('no kernel image')", "status 1 (no kernel image)", True),
        ("return", "ended early", True),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed (Killed)", False),
        ("result.update(passed=False, summary='busy', is_transient=True)", "busy", False),
    ],
)
def test_a_failure_is_named_and_kept_until_a_recheck_unless_it_is_transient(
    script_checks, statement, cause, is_stored
):
    script_checks(statement)
    obstacle = verify_gpu(DRIVER_13, A100).obstacle
    assert "carving" in obstacle and cause in obstacle
    script_checks()
    assert verify_gpu(DRIVER_13, A100).obstacle == (obstacle if is_stored else None)
    assert verify_gpu(DRIVER_13, A100, recheck=True).obstacle is None
    assert verify_gpu(DRIVER_13, A100).obstacle is None


def test_a_check_that_hangs_is_stopped(script_checks, monkeypatch):
    script_checks("time.sleep(1000)")
    monkeypatch.setattr(verification, "MAX_CHECK_SECONDS", 0.5)
    assert "hung" in verify_gpu(DRIVER_13, A100).obstacle


@pytest.mark.parametrize("damage", ["", "[]", '[{"name": "rendering", "passed": true, "su', "7"])
def test_a_damaged_record_is_no_pass(script_checks, tmp_path, damage):
    script_checks()
    verify_gpu(DRIVER_13, A100)
    (record,) = (tmp_path / "simbridge" / "gpu-checks").iterdir()
    record.write_text(damage)
    script_checks("result['passed'] = False")
    assert "carving" in verify_gpu(DRIVER_13, A100).obstacle


def test_the_checks_run_without_a_writable_cache(script_checks, tmp_path):
    (tmp_path / "simbridge").write_text("a file, where the folder should be")
    script_checks()
    assert len(verify_gpu(DRIVER_13, A100).results) == len(CHECKS)


def test_another_gpu_driver_toolchain_or_source_is_checked_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "PACKAGE_FOLDER", tmp_path)
    keys = [
        compute_key(DRIVER_13, A100, CUDA_13),
        compute_key(DRIVER_13, replace(A100, uuid="01" * 16), CUDA_13),
        compute_key(replace(DRIVER_13, release="580.82.07"), A100, CUDA_13),
        compute_key(DRIVER_13, A100, replace(CUDA_13, nvrtc=(13, 2))),
    ]
    for name in ("fusion.cu", "launch.cuh", "fusion.h", "tsdf.py"):
        (tmp_path / name).write_text(name)
        keys.append(compute_key(DRIVER_13, A100, CUDA_13))
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("driver", "capability", "toolchain", "words"),
    [
        (DRIVER_13, (8, 0), CUDA_13, None),
        (DRIVER_13, (7, 0), CUDA_12, None),
        (DRIVER_12, (8, 0), CUDA_12, None),
        (DRIVER_12, (8, 0), CUDA_13, "built for CUDA 13.0.*535.183.01.*uninstall -y torch.*cu(da)?12"),
        (DRIVER_12, (8, 0), replace(CUDA_13, torch_cuda=(12, 8)), "cuda-bindings 13.5.*535.*cu(da)?12"),
        (DRIVER_12, (8, 0), replace(CUDA_12, nvrtc=(13, 0)), "NVRTC 13.0 is too new"),
        (DRIVER_12, (8, 0), Toolchain("2.9.1", (12, 8), failure="No module named 'cuda'"), "`cuda12` extra"),
        (DRIVER_13, (8, 0), replace(CUDA_13, torch_cuda=None), "built without CUDA.*cu13"),
        (DRIVER_13, (7, 0), CUDA_13, "too new for this card.*cu(da)?12"),
        (DRIVER_13, (6, 1), CUDA_12, "card is not supported.*7.0"),
        (DRIVER_13, (12, 1), CUDA_12, "card is not supported by NVRTC 12.8"),
        (Driver("470.256.02", (11, 4)), (8, 0), CUDA_12, r"470.256.02 \(CUDA 11.4\) is not supported"),
    ],
)
def test_an_unsupported_card_driver_or_library_is_named(driver, capability, toolchain, words):
    found = find_incompatibility(driver, replace(A100, capability=capability), toolchain)
    assert found is None if words is None else re.search(words, found)


def test_the_installed_nvrtc_is_read_without_a_gpu():
    pytest.importorskip("cuda.core")
    toolchain = read_toolchain()
    assert {toolchain.nvrtc[0], toolchain.bindings_cuda[0]} <= {12, 13}
    assert {(7, 5), (9, 0)} <= set(toolchain.capabilities)


@pytest.fixture
def query_stand_in(tmp_path, monkeypatch):
    def query(**behavior):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(drivers, "DRIVER_LIBRARY", str(build_driver(tmp_path, **behavior)))
        return query_driver()

    return query


def test_the_driver_gives_its_version_and_gpus(query_stand_in):
    driver = query_stand_in(cuda_version=12040)
    assert driver.cuda_version == (12, 4)
    assert driver.gpus == (A100, Gpu(1, "GTX 1080", "01" * 16, (6, 1), 40_000_000_000))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("init", "cause"),
    [("return 803", "SYSTEM_DRIVER_MISMATCH"), ("__builtin_trap()", "was killed"), ("return 100", None)],
)
def test_a_broken_driver_is_told_from_one_without_gpus(query_stand_in, init, cause):
    driver = query_stand_in(init=init)
    assert not driver.gpus
    assert driver.failure is None if cause is None else cause in driver.failure
