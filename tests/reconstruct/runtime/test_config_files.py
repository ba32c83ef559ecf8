import pytest

from reconstruct.core.errors import InputError
from reconstruct.runtime.config_files import MAX_TOML_BYTES, read_toml_table


@pytest.mark.parametrize(
    "make_text",
    [
        lambda depth: "a = " + "[" * depth + "]" * depth,
        lambda depth: "a = " + "{b = " * depth + "1" + "}" * depth,
        lambda depth: "a." * depth + "b = 1",
        lambda depth: "[" + '"a" . ' * depth + "b]",
    ],
)
def test_nesting_past_the_limit_is_refused(tmp_path, make_text):
    path = tmp_path / "deep.toml"
    path.write_text(make_text(20) + "\n# " + "a." * 50 + '\nname = "' + "[a." * 50 + '"')
    assert "a" in read_toml_table(path)
    for depth in (40, 20_000):
        path.write_text(make_text(depth))
        with pytest.raises(InputError, match="over 32 deep, which is the limit"):
            read_toml_table(path)


def test_a_file_past_the_limit_is_refused(tmp_path):
    (tmp_path / "large.toml").write_text("#" * (MAX_TOML_BYTES + 1))
    with pytest.raises(InputError, match="over 4 MB"):
        read_toml_table(tmp_path / "large.toml")
