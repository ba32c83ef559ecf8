from tests.simbridge.editing.conftest import without_sam

__all__ = ["without_sam"]
