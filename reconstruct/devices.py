"""Turn the user's `--device` into a PyTorch device on which the kernels run."""

import logging

import torch

from cuda_kernels.backends.choice import backend_for
from cuda_kernels.backends.interface import BackendUnavailableError
from reconstruct.errors import InputError, unknown_name

DEVICES = ("auto", "cpu", "cuda")

logger = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    if name not in DEVICES:
        raise unknown_name("device", name, DEVICES)
    if name == "cpu":
        return torch.device("cpu")
    obstacle = why_not_cuda()
    if obstacle is None:
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        raise InputError(f"Device 'cuda' cannot be used. {obstacle} Use --device cpu or --device auto.")
    if torch.cuda.is_available():
        logger.warning("The GPU is not used. %s", obstacle)
    return torch.device("cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    from cuda_kernels.backends.cpu import instruction_sets

    return f"cpu ({instruction_sets()[0]}, {torch.get_num_threads()} threads)"


def why_not_cuda() -> str | None:
    if torch.version.cuda is None:
        return "This PyTorch is built without CUDA."
    if not torch.cuda.is_available():
        return "PyTorch finds no NVIDIA GPU."
    try:
        backend_for(torch.device("cuda", torch.cuda.current_device()))
    except BackendUnavailableError as error:
        return str(error)
    return None
