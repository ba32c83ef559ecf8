import pytest

from reconstruct.core.errors import InputError
from reconstruct.runtime.config_files import read_toml_table
from reconstruct.runtime.text import read_text
from reconstruct.scans.files import read_numbers


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_toml_and_a_scans_numbers_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    path = tmp_path / "saved"
    path.write_text('[objects."théière"]\nyaw = 90  # In °\n', encoding, newline=newline)
    assert read_toml_table(path) == {"objects": {"théière": {"yaw": 90}}}
    path.write_text("# Caméra à 30°\n525 0 319.5\n0 525 239.5\n", encoding, newline=newline)
    assert read_numbers(path).tolist() == [525, 0, 319.5, 0, 525, 239.5]


def test_a_missing_file_is_refused_and_an_empty_or_zero_padded_one_is_read(tmp_path):
    path = tmp_path / "poses.txt"
    with pytest.raises(InputError, match=r"Cannot read .*poses\.txt"):
        read_text(path)
    path.touch()
    assert read_text(path) == ""
    path.write_bytes(b"1 2 3\n" + bytes(64))  # A log may end like this after a power cut.
    assert read_text(path).splitlines()[0] == "1 2 3"
