import numpy as np
import pytest
import torch
import trimesh

from cuda_kernels.gaussians import SH_REST_COUNTS, Gaussians, concatenate
from reconstruct.core.errors import InputError
from reconstruct.scene.splat_operations import transform_splats
from reconstruct.scene.splat_ply import read_ply, write_ply


def gaussians(count, rest=3):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3,), (3,), (4,), (), (3,), (rest, 3)]
    splats = Gaussians(*(torch.randn(count, *shape, generator=generator) for shape in shapes))
    splats.wxyz.div_(splats.wxyz.norm(dim=1, keepdim=True))
    return splats


@pytest.mark.parametrize("count", [0, 7])
@pytest.mark.parametrize("rest", SH_REST_COUNTS)
def test_splats_come_back_as_they_were_written(tmp_path, count, rest):
    splats = gaussians(count, rest).map(torch.Tensor.requires_grad_)
    write_ply(tmp_path / "a.ply", splats)
    read = read_ply(tmp_path / "a.ply").tensors()
    torch.testing.assert_close(read, splats.tensors())
    assert all(tensor.is_contiguous() for tensor in read)


def test_inferred_marks_follow_their_splats_into_the_file(tmp_path):
    splats = concatenate([gaussians(2, rest=0).mark_inferred(), gaussians(3)])[torch.tensor([4, 0, 2, 1])]
    write_ply(tmp_path / "a.ply", transform_splats(splats, np.eye(4)))
    assert read_ply(tmp_path / "a.ply").is_inferred().tolist() == [False, True, False, True]
    assert len(trimesh.load(tmp_path / "a.ply").vertices) == 4
    write_ply(tmp_path / "a.ply", gaussians(3))
    assert not read_ply(tmp_path / "a.ply").is_inferred().any()


def test_another_reader_finds_the_standard_properties(tmp_path):
    splats = gaussians(5)
    write_ply(tmp_path / "a.ply", splats)
    table = trimesh.load(tmp_path / "a.ply").metadata["_ply_raw"]["vertex"]["data"]
    expected = {
        "y": splats.means[:, 1],
        "f_dc_2": splats.sh_dc[:, 2],
        "f_rest_1": splats.sh_rest[:, 1, 0],
        "f_rest_3": splats.sh_rest[:, 0, 1],
        "opacity": splats.opacity_logits,
        "scale_2": splats.log_scales[:, 2],
        "rot_0": splats.wxyz[:, 0],
    }
    for name, column in expected.items():
        np.testing.assert_allclose(table[name], column, atol=1e-6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a PLY file of splats"),
        (lambda data: data.replace(b"binary_little_endian", b"ascii"), "not a PLY file of splats"),
        (lambda data: data.replace(b"property float opacity\n", b""), "does not have the properties"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data.replace(b"vertex 5", b"vertex 6"), "cut short"),
        (lambda data: data[:-4] + np.float32("nan").tobytes(), "not finite"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, damage, message):
    path = tmp_path / "a.ply"
    write_ply(path, gaussians(5))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=rf"a\.ply .*{message}"):
        read_ply(path)
