import tomllib

import pytest

from reconstruct.core.errors import InputError
from simbridge.viewer.corrections_file import CorrectionsFile, merge_tables

SPLIT = {"object": "can", "names": ["jar", "lid"], "at": 0.05}
LAYOUTS = {
    "tables": '# Weighed.\n[objects.box]\nmass = 0.3  # kg\n\n[[split]]\nobject = "a"\nnames = ["b", "c"]\n',
    "scattered": "[objects.box]\nmass = 0.3  # kg\n[robot]\nyaw_degrees = 3\n[objects.cup]\nfixed = true\n",
    "inline": 'objects = {box = {mass = 0.3}}  # kg\nsplit = [{object = "a", names = ["b", "c"]}]\n',
    "dotted": "objects.box.mass = 0.3  # kg\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_saving_keeps_the_values_and_comments_of_a_file(tmp_path, layout, encoding):
    (path := tmp_path / "mine.toml").write_text(LAYOUTS[layout], encoding=encoding)
    file = CorrectionsFile.read(path)
    objects = file.table["objects"] | {"box": {"mass": 0.3, "name": "Käse 1.5"}, "my lid": {"drop": True}}
    table = file.table | {"objects": objects, "split": [*file.table.get("split", []), SPLIT]}
    saved = file.save(table)
    assert list(tmp_path.iterdir()) == [path]
    assert tomllib.loads(path.read_text("utf-8")) == table and "# kg" in path.read_text("utf-8")
    saved.save(file.table)
    assert tomllib.loads(path.read_text("utf-8")) == file.table and "# kg" in path.read_text("utf-8")


def test_saving_writes_through_a_link_and_keeps_permissions(tmp_path):
    (target := tmp_path / "target.toml").write_text("# Mine.\n")
    target.chmod(0o600)
    (link := tmp_path / "link.toml").symlink_to(target)
    CorrectionsFile.read(link).save({"split": [SPLIT]})
    assert link.is_symlink() and "[[split]]" in target.read_text() and target.stat().st_mode & 0o777 == 0o600


def test_an_outdated_version_is_saved_beside_the_file(tmp_path):
    file = CorrectionsFile.read(path := tmp_path / "mine.toml")
    path.write_text("# Another's.\n")
    assert file.save({"split": [SPLIT]}).path == tmp_path / "mine-2.toml"
    assert path.read_text() == "# Another's.\n"


def test_a_merge_takes_both_sides_changes_and_refuses_a_conflict():
    base = {"objects": {"box": {"name": "a"}}, "split": [{"object": "old"}]}
    ours = {"split": [{"object": "old"}, {"object": "ours"}], "robot": {"position": [1, 2]}}
    theirs = {"objects": {"box": {"name": "a", "mass": 1}}, "split": [{"object": "theirs"}]}
    assert merge_tables(base, ours, theirs) == {
        "objects": {"box": {"mass": 1}},
        "split": [{"object": "theirs"}, {"object": "ours"}],
        "robot": {"position": [1, 2]},
    }
    with pytest.raises(InputError, match="`position` was changed both"):
        merge_tables(base, ours, {"robot": {"position": [3, 4]}})
