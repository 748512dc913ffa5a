"""A stand-in for NVIDIA's driver library that reports one GTX 1080, and can run nothing."""

import os
import subprocess

_SOURCE = """
#include <cstring>
extern "C" {
int cuInit(int) { return 0; }
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int size, int) { strncpy(name, "GTX 1080", size); return 0; }
int cuDeviceGetAttribute(int* value, int which, int) { *value = which == 75 ? 6 : 1; return 0; }
}
"""


def pascal_environment(folder):
    """Environment variables under which a process finds that driver."""
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return os.environ | {"LD_LIBRARY_PATH": search}
