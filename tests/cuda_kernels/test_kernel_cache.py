import os
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("cuda.core")
from cuda_kernels.backends import nvrtc

pytestmark = pytest.mark.slow


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The sources that were compiled in this process, which starts with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sources, compile_ = [], nvrtc._compile_cubin
    monkeypatch.setattr(
        nvrtc, "_compile_cubin", lambda source, options: sources.append(source) or compile_(source, options)
    )
    return sources


def as_a_new_process(architecture="sm_90"):
    return nvrtc.load_cubin.__wrapped__("adam", architecture)


def stored_files():
    return [path for path in nvrtc.get_kernel_cache_folder().rglob("*") if path.is_file()]


def test_processes_that_start_together_leave_one_whole_entry(compiled):
    script = "import sys; from cuda_kernels.backends.nvrtc import *; input(); "
    script += "sys.stdout.buffer.write(load_cubin('adam', 'sm_90'))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(3)]
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert {process.communicate()[0] for process in processes} == {as_a_new_process()}
    assert not compiled
    assert len(stored_files()) == 1


def test_a_damaged_entry_is_compiled_again_and_replaced(compiled):
    code = as_a_new_process()
    (entry,) = stored_files()
    entry.write_bytes(entry.read_bytes()[:1000])
    assert as_a_new_process() == code == as_a_new_process()
    assert len(compiled) == 2


def test_another_architecture_or_a_changed_header_is_compiled_anew(compiled, tmp_path, monkeypatch):
    copy = shutil.copytree(nvrtc.CUDA_SOURCES.parent, tmp_path / "csrc")
    monkeypatch.setattr(nvrtc, "CUDA_SOURCES", copy / "cuda")
    code = as_a_new_process()
    assert as_a_new_process("sm_80") != code
    header = copy / "cuda" / "launch.cuh"
    header.write_text(header.read_text().replace("kThreads = 256", "kThreads = 128"))
    assert as_a_new_process() != code


def test_a_cache_that_cannot_be_written_costs_only_a_warning(compiled, tmp_path, caplog):
    (tmp_path / "simbridge").write_text("a file, where the folder should be")
    assert b".text.adam" in as_a_new_process()
    assert "XDG_CACHE_HOME" in caplog.text
