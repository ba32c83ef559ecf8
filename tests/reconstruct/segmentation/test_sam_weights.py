"""Loading the weights of SAM 2.1, and building without them."""

import os
import shutil
import socket
import subprocess

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download

import reconstruct
from reconstruct.config import BuildConfig
from reconstruct.runtime.weights import MODEL_FILES
from reconstruct.scene.reader import read_manifest
from reconstruct.segmentation.sam import SAM_WEIGHTS, Sam, check_weights_folder
from simbridge.building.build import is_up_to_date
from tests.reconstruct.stages import block, orbit, table, write_scan
from tests.simbridge.cli.commands import COMMAND

pytestmark = pytest.mark.slow


@pytest.fixture
def weights(tmp_path):
    for name in MODEL_FILES:
        shutil.copyfile(hf_hub_download(SAM_WEIGHTS.hub_id, name), tmp_path / name)
    return tmp_path


def test_weights_come_from_a_folder_and_damaged_ones_are_refused(weights):
    image = np.full((120, 160, 3), 200, np.uint8)
    image[30:90, 50:110] = (180, 20, 20)
    proposals = Sam.load(check_weights_folder(weights), torch.device("cpu")).predict(
        image, [np.array([[80, 60]])]
    )
    assert np.mean(max(proposals, key=lambda each: each.predicted_iou).mask == (image[..., 1] == 20)) > 0.98
    os.truncate(weights / "model.safetensors", 100_000_000)
    with pytest.raises(reconstruct.InputError, match="cannot be read"):
        Sam.load(weights, torch.device("cpu"))
    (weights / "config.json").unlink()
    with pytest.raises(reconstruct.InputError, match=r"has no config\.json"):
        check_weights_folder(weights)


@pytest.mark.parametrize("fault", ["could not be downloaded", "are damaged"])
def test_without_usable_weights_a_build_uses_geometry_and_says_so(tmp_path, caplog, fault):
    cache = tmp_path / "cache" / f"models--{SAM_WEIGHTS.hub_id.replace('/', '--')}"
    if fault == "are damaged":
        files = {"refs/main": "0" * 40} | {f"snapshots/{'0' * 40}/{name}": "{}" for name in MODEL_FILES}
        for name, text in files.items():
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            (cache / name).write_text(text)
    scan = write_scan(tmp_path / "scan", [*table(), block((0.08, 0.06, 0.06))], orbit(6), 1.3)
    with socket.socket() as closed_port:  # It is bound and never listens, so it refuses connections.
        closed_port.bind(("127.0.0.1", 0))
        offline = {"HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        environment = os.environ | offline | {"HF_HUB_CACHE": str(cache.parent)}
        line = [*COMMAND, "build", scan, "-o", tmp_path / "scene", "--quality", "brief", "--hold-out"]
        result = subprocess.run(line, env=environment, capture_output=True, text=True)
        if fault == "are damaged":
            again = subprocess.run(line, env=environment, capture_output=True, text=True)
            assert "up to date" in again.stdout + again.stderr
    assert result.returncode == 0, result.stderr
    manifest = read_manifest(tmp_path / "scene")
    assert (manifest.built_from.segmenter, len(manifest.objects)) == ("geometry", 1)
    assert fault in result.stderr and any(fault in warning for warning in manifest.quality.warnings)
    assert manifest.quality.psnr_db and manifest.quality.perceptual_distance is None
    assert "DINOv2 was not used" in result.stderr and "perceptual distance not measured" in result.stdout
    caplog.set_level("INFO", "simbridge")
    assert not is_up_to_date(BuildConfig(scan, tmp_path / "scene", "brief", hold_out=True))
    assert "now available" in caplog.text
