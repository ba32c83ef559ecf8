import subprocess
import sys
from itertools import count

import pytest

from reconstruct.core.errors import InputError
from reconstruct.runtime.atomic_output import RECEIPT_NAME, open_draft_folder


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def run(out, files, kind="scene"):
    with open_draft_folder(out, kind) as folder:
        put(folder, files)


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path != folder / RECEIPT_NAME)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


def test_the_output_appears_only_when_the_block_ends(tmp_path):
    out = tmp_path / "new" / "out"
    with open_draft_folder(out, "scene") as folder:
        assert list(folder.iterdir()) == []
        put(folder, {"a/b": "1"})
        assert not out.exists()
    assert contents(out) == {"a/b": "1"}
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_leaves_neither_files_nor_new_parents(tmp_path, error):
    with pytest.raises(error), open_draft_folder(tmp_path / "a" / "b" / "out", "scene") as folder:
        put(folder, {"half": "1"})
        raise error
    assert list(tmp_path.iterdir()) == []


def test_a_failure_leaves_the_earlier_output_as_it_was(tmp_path):
    run(tmp_path / "out", {"a": "old"})
    with pytest.raises(RuntimeError), open_draft_folder(tmp_path / "out", "scene") as folder:
        put(folder, {"a": "new"})
        raise RuntimeError
    assert contents(tmp_path / "out") == {"a": "old"}


def test_reruns_replace_our_files_and_keep_those_of_the_user(tmp_path):
    run(tmp_path, {"a": "old", "stale/b": "old"})
    put(tmp_path, {"notes/day": "mine"})
    (tmp_path / "link").symlink_to("nowhere")
    run(tmp_path / "trial", {"results": "mine"}, kind="evaluation")
    for _ in range(2):
        run(tmp_path, {"a": "new"})
    kept = contents(tmp_path)
    assert kept.pop(f"trial/{RECEIPT_NAME}")
    assert kept == {"a": "new", "notes/day": "mine", "trial/results": "mine"}
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize(
    ("theirs", "ours", "kept"),
    [("x", "x", "x.kept"), ("x", "x/y", "x.kept"), ("x/y", "x", "x.kept/y")],
)
def test_a_users_file_steps_aside_for_a_new_one_of_the_same_name(tmp_path, theirs, ours, kept):
    run(tmp_path, {})
    put(tmp_path, {theirs: "mine"})
    run(tmp_path, {ours: "new"})
    assert contents(tmp_path) == {ours: "new", kept: "mine"}


def test_a_link_to_a_folder_stays_a_link(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "out").symlink_to("disk")
    run(tmp_path / "out", {"a": "1"})
    assert (tmp_path / "out").is_symlink() and contents(tmp_path / "disk") == {"a": "1"}


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("photos", "not empty"),
        ("damaged", "not empty"),
        ("trial", "not an earlier scene output"),
        ("photos/cat", "is a file"),
        ("photos/cat/out", "Cannot write"),
        ("x" * 300, "Cannot write"),
        ("scene/objects", "current folder"),
        ("scene", "current folder"),
    ],
)
def test_a_place_that_is_not_ours_is_refused_before_any_work(tmp_path, monkeypatch, out, message):
    put(tmp_path, {"photos/cat": "mine", f"damaged/{RECEIPT_NAME}": "[]"})
    run(tmp_path / "trial", {"results": "1"}, kind="evaluation")
    run(tmp_path / "scene", {"objects/mug": "1"})
    monkeypatch.chdir(tmp_path / "scene" / "objects")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message), open_draft_folder(tmp_path / out, "scene"):
        pytest.fail("the block ran")
    assert contents(tmp_path) == before


# It dies, with no chance to tidy up, at the nth thing that it asks of the system.
DYING = """
import os, sys
from pathlib import Path
from reconstruct.runtime import atomic_output

if sys.argv[3] == "in two steps":
    atomic_output._swap_folders = lambda *_: False
left = iter(range(int(sys.argv[2])))
watched = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "ctypes.dlsym")
sys.addaudithook(lambda event, _: event in watched and next(left, None) is None and os._exit(9))
with atomic_output.open_draft_folder(Path(sys.argv[1]), "scene") as folder:
    for name in "ab":
        (folder / name).write_text("new")
"""


@pytest.mark.slow
@pytest.mark.parametrize("swapping", ["in one step", "in two steps"])
def test_a_kill_at_any_moment_leaves_the_old_output_or_the_new_one(tmp_path, swapping):
    out, seen = tmp_path / "out", set()
    for moment in count():
        run(out, {"a": "old", "b": "old"})
        assert list(tmp_path.iterdir()) == [out]
        put(out, {"notes": "mine"} if not moment else {})
        code = subprocess.run([sys.executable, "-c", DYING, out, str(moment), swapping]).returncode
        if swapping == "in two steps":  # The next run mends that, even if it gets no further.
            with pytest.raises(RuntimeError), open_draft_folder(out, "scene"):
                raise RuntimeError
        found = contents(out)
        assert found == {"a": found["a"], "b": found["a"], "notes": "mine"}
        seen.add((code, found["a"]))
        if code != 9:
            break
    assert seen == {(9, "old"), (9, "new"), (0, "new")}


def test_a_second_run_on_the_same_folder_is_refused_and_spoils_nothing(tmp_path):
    with open_draft_folder(tmp_path / "out", "scene") as folder:
        put(folder, {"a": "first"})
        with pytest.raises(InputError, match="Another run is writing"):
            run(tmp_path / "out", {"a": "second"})
    assert contents(tmp_path / "out") == {"a": "first"}
