import numpy as np
import pytest

from reconstruct import InputError
from reconstruct.splats.importing import read_external_ply

SHAPE = ["opacity", "rot_0", "rot_1", "rot_2", "rot_3", "scale_0", "scale_1"]


def names_of(rest, flat=False):
    harmonics = [*(f"f_dc_{k}" for k in range(3)), *(f"f_rest_{k}" for k in range(3 * rest))]
    return [*SHAPE, *([] if flat else ["scale_2"]), "x", "y", "z", *harmonics]


def write(path, names, encoding="binary_little_endian", kind="float"):
    """Five splats with random values, which it returns by name."""
    table = np.random.default_rng(0).normal(size=(5, len(names))).astype(np.float32)
    lines = ["ply", f"format {encoding} 1.0", "comment by another trainer", "element vertex 5"]
    header = "\r\n".join([*lines, *(f"property {kind} {name}" for name in names), "end_header", ""])
    text = "".join(" ".join(map(str, row)) + "\n" for row in table).encode()
    dtype = (">" if "big" in encoding else "<") + ("f8" if kind == "double" else "f4")
    path.write_bytes(header.encode() + (text if encoding == "ascii" else table.astype(dtype).tobytes()))
    return dict(zip(names, table.T, strict=True))


@pytest.mark.parametrize("rest", [0, 3, 8, 15, 24])
@pytest.mark.parametrize(
    ("encoding", "kind"),
    [("binary_little_endian", "float"), ("binary_big_endian", "double"), ("ascii", "float32")],
)
def test_any_degree_order_and_encoding_is_read(tmp_path, rest, encoding, kind):
    columns = write(tmp_path / "a.ply", names_of(rest), encoding, kind)
    splats, warnings = read_external_ply(tmp_path / "a.ply")
    assert (splats.sh_rest.shape[1], len(warnings)) == (min(rest, 15), rest > 15)
    np.testing.assert_array_equal(splats.means[:, 1], columns["y"])
    np.testing.assert_array_equal(splats.log_scales[:, 2], columns["scale_2"])
    if rest:
        np.testing.assert_array_equal(splats.sh_rest[:, 2, 1], columns[f"f_rest_{rest + 2}"])


def test_flat_gaussians_get_a_thin_third_side(tmp_path):
    write(tmp_path / "a.ply", names_of(15, flat=True))
    sides = read_external_ply(tmp_path / "a.ply")[0].log_scales.exp()
    assert (sides[:, 2] < 0.01 * sides[:, :2].amin(1)).all()


def test_cloudcompares_prefix_on_the_fields_makes_no_difference(tmp_path):
    write(tmp_path / "a.ply", names_of(3))
    write(tmp_path / "b.ply", [name if name in "xyz" else f"scalar_{name}" for name in names_of(3)])
    plain, prefixed = (read_external_ply(tmp_path / name)[0] for name in ("a.ply", "b.ply"))
    np.testing.assert_array_equal(prefixed.log_scales, plain.log_scales)
    np.testing.assert_array_equal(prefixed.sh_rest, plain.sh_rest)


def test_a_point_cloud_is_called_one(tmp_path):
    write(tmp_path / "a.ply", ["x", "y", "z", "red", "green", "blue"])
    with pytest.raises(InputError, match="plain point cloud"):
        read_external_ply(tmp_path / "a.ply")


def test_a_damaged_file_gives_finite_splats_or_a_refusal(tmp_path):
    write(path := tmp_path / "a.ply", names_of(3))
    whole, random = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0)
    for turn in range(400):
        data = whole[: random.integers(1, len(whole)) if turn % 4 == 0 else None].copy()
        data[random.integers(len(data), size=2)] = random.integers(256, size=2)
        path.write_bytes(data.tobytes())
        try:
            assert all(tensor.isfinite().all() for tensor in read_external_ply(path)[0].tensors())
        except InputError as error:
            assert str(path) in str(error)
