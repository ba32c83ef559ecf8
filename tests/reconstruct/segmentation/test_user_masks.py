import shutil

import numpy as np
import pytest
from PIL import Image

import reconstruct
from reconstruct.scene.build_inputs import BuildInputs
from reconstruct.segmentation.segmenters import UserMaskSegmenter
from tests.reconstruct.found_objects import find_objects
from tests.reconstruct.stages import BLUE, GREEN, HEIGHT, RED, WIDTH, block, orbit, table, write_scan

# Neither shape nor color tells the first two apart.
TWINS = [block((0.07, 0.09, 0.05), (x, 0, 0)) for x in (-0.035, 0.035)]
UNMASKED = block((0.06, 0.06, 0.06), (0, 0.16, 0), BLUE)
MASKED_FRAMES = (1, 4, 7, 10)  # Frame 4 is held out.


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """Return a scan, and the label image of each masked frame. The labels swap between frames."""
    folder, poses = tmp_path_factory.mktemp("masks"), orbit(12)
    scan = write_scan(folder / "scan", [*table(), *TWINS, UNMASKED], poses, 1.3)
    painted = write_scan(
        folder / "painted", [*table(), (TWINS[0][0], RED), (TWINS[1][0], GREEN), UNMASKED], poses
    )
    labels = {}
    for index in MASKED_FRAMES:
        red, green, blue = np.array(Image.open(painted / f"frame-{index:06d}.color.png"), float).transpose(
            2, 0, 1
        )
        first, second = (1, 2) if index % 2 else (2, 1)
        labels[index] = (first * (red > 4 * green) + second * ((green > 2 * red) & (green > blue))).astype(
            np.uint8
        )
    return scan, labels


def save(folder, labels, name="frame-{:06d}.png", convert=Image.fromarray):
    folder.mkdir()
    for index, image in labels.items():
        convert(image).save(folder / name.format(index))
    return folder


def as_colors(labels):
    return Image.fromarray(np.array([(0, 0, 0, 0), (255, 0, 0, 255), (0, 0, 255, 255)], np.uint8)[labels])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "convert"),
    [("frame-{:06d}.png", Image.fromarray), ("mask_{}.PNG", as_colors)],
    ids=["gray levels", "colors"],
)
def test_the_masks_decide_what_the_objects_are(masked, tmp_path, name, convert):
    scan, labels = masked
    found = find_objects(scan, masks=save(tmp_path / "masks", labels, name, convert))
    found.assert_are(TWINS, within=0.006)
    assert found.warnings == []


@pytest.mark.slow
def test_masks_that_show_the_bare_table_give_a_warning_and_no_object(masked, tmp_path):
    scan, labels = masked
    elsewhere = np.zeros((HEIGHT, WIDTH), np.uint8)
    elsewhere[140:175, 20:70] = 1
    found = find_objects(scan, masks=save(tmp_path / "masks", dict.fromkeys(labels, elsewhere)))
    assert found.result.bodies == []
    assert any("belong to these frames" in warning.text for warning in found.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ({}, "holds no PNG"),
        ({1: np.ones((90, 120), np.uint8)}, "is 120x90, and its photo is 240x180"),
        ({99: np.ones((HEIGHT, WIDTH), np.uint8)}, "matches no usable frame"),
        ({1: np.zeros((HEIGHT, WIDTH), np.uint8)}, "are empty"),
        ({1: np.random.default_rng(0).integers(0, 255, (HEIGHT, WIDTH, 3), np.uint8)}, "like a photo"),
    ],
)
def test_unusable_masks_are_refused_before_any_work(masked, tmp_path, labels, words):
    with pytest.raises(reconstruct.InputError, match=words):
        reconstruct.build(masked[0], tmp_path / "scene", masks=save(tmp_path / "masks", labels))
    assert [path.name for path in tmp_path.iterdir()] == ["masks"]


def test_a_mask_that_was_cut_short_is_named(masked, tmp_path):
    path = save(tmp_path / "masks", masked[1]) / "frame-000007.png"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(reconstruct.InputError, match=r"frame-000007\.png is cut short"):
        UserMaskSegmenter.read(path.parent, reconstruct.read_scan(masked[0]))


def test_changed_masks_make_a_scene_out_of_date(masked, tmp_path):
    masks = save(tmp_path / "masks", masked[1])
    record = BuildInputs.collect(masked[0], tmp_path / "scene", {"masks": masks}).to_record()
    assert BuildInputs.collect(masked[0], tmp_path / "scene", {"masks": masks}).describe_changes(record) == []
    shutil.copyfile(masks / "frame-000001.png", masks / "frame-000007.png")
    assert BuildInputs.collect(masked[0], tmp_path / "scene", {"masks": masks}).describe_changes(record)
