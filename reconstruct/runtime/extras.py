"""Explain how to install a missing optional extra or system library."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from cuda_kernels.installation import format_install_command
from reconstruct.core.errors import InputError

# The modules that each extra brings.
EXTRAS = {
    "cuda": ("cuda.core",),
    "export": ("pxr", "gsplat"),
    "gsplat": ("gsplat", "cuda.core"),
    "ray": ("ray",),
}

# The libraries that Open3D links to, each with its Debian and its Fedora package.
SYSTEM_LIBRARIES = {
    "libusb-1.0.so.0": ("libusb-1.0-0", "libusb1"),
    "libEGL.so.1": ("libegl1", "libglvnd-egl"),
    "libGL.so.1": ("libgl1", "libglvnd-glx"),
    "libX11.so.6": ("libx11-6", "libX11"),
    "libudev.so.1": ("libudev1", "systemd-libs"),
    "libidn2.so.0": ("libidn2-0", "libidn2"),
    "libgomp.so.1": ("libgomp1", "libgomp"),
}


@contextmanager
def require_extra(extra: str, use: str) -> Iterator[None]:
    """Turn a failed import of an extra's module into an `InputError` that says how to install the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in EXTRAS[extra]:
            raise
        raise InputError(f"{use} needs the `{extra}` extra. Run: {format_install_command(extra)}") from error


def explain_missing_library(error: BaseException) -> str | None:
    """Return install commands if `error` is about a missing system library, or else None.

    The commands install every library, because the loader reports only the first that is missing.
    """
    missing = re.search(r"(\S+\.so[.\d]*): cannot open shared object file", str(error))
    if missing is None or missing[1] not in SYSTEM_LIBRARIES:
        return None
    debian, fedora = (" ".join(packages) for packages in zip(*SYSTEM_LIBRARIES.values(), strict=True))
    return (
        f"The system library {missing[1]} is missing.\n"
        f"On Debian or Ubuntu, run: sudo apt-get install -y {debian}\n"
        f"On Fedora or RHEL: sudo dnf install -y {fedora}"
    )
