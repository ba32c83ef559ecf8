"""Where results that can be worked out again are kept."""

import os
from pathlib import Path


def get_cache_home() -> Path:
    """Raises `RuntimeError` for a user without a home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "simbridge"
