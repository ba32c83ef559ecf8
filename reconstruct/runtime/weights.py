"""Load a pretrained model from a folder that the user chose, or else from the Hugging Face Hub."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import console

MODEL_FILES = ("config.json", "model.safetensors")

Model = TypeVar("Model")


class WeightsUnavailableError(RuntimeError):
    """The weights could not be downloaded, or the downloaded ones could not be read."""


@dataclass(frozen=True)
class PretrainedWeights:
    """A model's files on the Hub, and the settings with which a user supplies a copy of them."""

    name: str
    hub_id: str
    size_mb: int
    variable: str  # The environment variable that names a folder with the files.
    option: str | None = None  # The command-line option that does the same.

    def check_folder(self, given: str | os.PathLike[str] | None = None) -> Path | None:
        """Return the folder that the user chose, by argument or environment variable, if any."""
        given = given or os.environ.get(self.variable)
        if not given:
            return None
        folder = Path(given).expanduser()
        for name in MODEL_FILES:
            if not (folder / name).is_file():
                advice = f"Give a folder that holds the files of {self.hub_id}."
                raise InputError(f"{folder} has no {name}. {advice}")
        return folder

    def load(self, folder: Path | None, read: Callable[[Path], Model]) -> Model:
        """Call `read` on `folder`, or else on the Hugging Face cache, downloading the files once.

        Raises:
            InputError: If `folder` does not hold usable weights.
            WeightsUnavailableError: If the download fails, or the cached weights are damaged.
        """
        source = folder or self._download()
        try:
            return read(source)
        except Exception as error:  # Damaged files raise errors of many kinds.
            cause = str(error).partition("\n")[0][:120].rstrip(".")
            if folder is not None:
                raise InputError(
                    f"The {self.name} weights in {folder} cannot be read ({cause}). Copy them again."
                ) from error
            repair = f"`hf download {self.hub_id} --force-download` replaces them"
            raise WeightsUnavailableError(f"its downloaded weights are damaged. {repair}") from error

    def _download(self) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = [try_to_load_from_cache(self.hub_id, name) for name in MODEL_FILES]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        console.print(f"Downloading {self.hub_id} ({self.size_mb} MB, once).")
        try:
            paths = [Path(hf_hub_download(self.hub_id, name)) for name in MODEL_FILES]
        except Exception as error:  # The network and the disk raise errors of many kinds.
            advice = f"Connect to the network, or give {self.option or self.variable} a copy of {self.hub_id}"
            raise WeightsUnavailableError(f"its weights could not be downloaded. {advice}") from error
        return paths[0].parent


def read_transformers_model(model_class: Any, folder: Path, **options: Any) -> Any:
    """Read a `transformers` model for inference. Raise `ValueError` if the files lack any of its weights."""
    from transformers.utils import logging

    logging.set_verbosity_error()  # This hides notices about layers that only the checkpoint has.
    logging.disable_progress_bar()
    model, report = model_class.from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, **options
    )
    if report["missing_keys"] or not all(weights.isfinite().all() for weights in model.parameters()):
        raise ValueError("some weights are missing or not finite")
    return model.eval()
