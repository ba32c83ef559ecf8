import numpy as np

from reconstruct.assets.mesh_splats import MeshSamples
from simbridge.rendering import robot_splats


def test_dots_are_painted_once_unless_their_file_is_damaged_or_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    dots, calls = MeshSamples(*np.random.default_rng(0).random((3, 50, 3)), 0.25), []

    def paintings():
        (found,) = robot_splats.cache_panda_samples(lambda: calls.append(1) or {"a.b": dots}).items()
        np.testing.assert_equal(found, ("a.b", dots))
        return len(calls)

    assert [paintings(), paintings()] == [1, 1]
    path = tmp_path / "simbridge" / "panda.npz"
    path.write_bytes(path.read_bytes().replace(dots.colors.tobytes()[:8], bytes(8)))
    assert [paintings(), paintings()] == [2, 2]
    monkeypatch.setattr(robot_splats, "CACHE_KEY_PACKAGES", ["numpy"])
    assert paintings() == 3
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert paintings() == 4
