import pytest

from tests.simbridge.cli.commands import refusal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("text", "message"), [("[]", "not an episode"), ('{"format_version": 2}', "upgrade")]
)
def test_what_is_no_episode_is_refused(bare_scene, tmp_path, text, message):
    (tmp_path / "episode.json").write_text(text)
    assert message in refusal(tmp_path, "view", bare_scene.folder, "--replay", "episode.json")
