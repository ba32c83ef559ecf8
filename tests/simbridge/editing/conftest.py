import pytest

from reconstruct.segmentation import sam


@pytest.fixture
def without_sam(monkeypatch, tmp_path):
    """Empty the model cache and forbid the hub, so that objects are segmented by geometry alone."""
    from huggingface_hub import constants

    monkeypatch.delenv(sam.SAM_WEIGHTS.variable, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
