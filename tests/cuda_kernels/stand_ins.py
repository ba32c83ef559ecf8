"""What stands in for a GPU on a machine without one."""

import os
import subprocess

from cuda_kernels.known_answers.workload import Workload

# For tests that run the checks many times.
SMALL = Workload(
    width=72, height=54, gaussians=500, clustered_gaussians=40, environments=2, voxel_size_m=0.036
)

DRIVER_SOURCE = """
#include <string.h>
#include <unistd.h>
extern "C" {
int cuInit(unsigned) { INIT; }
int cuGetErrorName(int, const char** name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* handle, int index) { *handle = index; return 0; }
int cuDeviceGetName(char* name, int, int handle) { strcpy(name, handle ? "GTX 1080" : "A100"); return 0; }
int cuDeviceGetUuid(char* uuid, int handle) { memset(uuid, handle, 16); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { *bytes = 40000000000; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int handle) {
  *value = attribute == 75 ? (handle ? 6 : 8) : handle;
  return 0;
}
}
"""


def build_driver(folder, cuda_version=13000, init="return 0"):
    """Compile a `libcuda.so.1` that lists an A100 and a GTX 1080, and can run nothing on them."""
    library = folder / "libcuda.so.1"
    source = DRIVER_SOURCE.replace("VERSION", str(cuda_version)).replace("INIT", init)
    command = [os.environ.get("CXX", "c++"), "-x", "c++", "-shared", "-fPIC", "-o", library, "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return library
