"""AMD GPUs: the runtime and the facts."""

import torch

from tuner.backends.gpu import GpuBackend
from tuner.backends.launcher import Driver
from tuner.backends.rocm import find_library
from tuner.core.device import Device

# Values of hipDeviceAttribute_t.
_CLOCK_KHZ = 5
_L2_BYTES = 19
_MULTIPROCESSOR_THREADS = 57
_MEMORY_BUS_BITS = 59
_MEMORY_CLOCK_KHZ = 60
_MULTIPROCESSORS = 63
_BLOCK_SHARED_BYTES = 74
_WARP_SIZE = 87

# HIP reports only L2, and inputs rotated past that would still be served by the Infinity Cache
# behind it. This is the most, in MB, that a card of the architecture has.
_INFINITY_CACHE_MB = {
    "gfx942": 256,
    "gfx950": 256,
    "gfx1030": 128,
    "gfx1031": 96,
    "gfx1032": 32,
    "gfx1034": 16,
    "gfx1100": 96,
    "gfx1101": 64,
    "gfx1102": 32,
    "gfx1151": 32,
    "gfx1200": 32,
    "gfx1201": 64,
}


def matrix_units(arch: str) -> str:
    """The matrix instruction that the kernels can use; CDNA1's is not among them.

    Nor is that of gfx1170 and its kin, which are numbered as gfx11 but lack its form of WMMA.
    """
    if arch in ("gfx90a", "gfx942", "gfx950"):
        return "mfma"
    return "wmma" if arch.startswith(("gfx110", "gfx115", "gfx120")) else "none"


def open_gpu(index: int) -> GpuBackend:
    card = torch.cuda.get_device_properties(index)
    driver = Driver(find_library("amdhip64"), hip=True, index=index)
    # As in `gfx942:sramecc+:xnack-`. Code built without naming those features runs with any.
    arch = card.gcnArchName.partition(":")[0]
    shared_bytes = driver.attribute(_BLOCK_SHARED_BYTES)
    # RDNA's multiprocessor, which HIP counts and places blocks on, is a pair of compute units
    # with the shared memory of both.
    compute_units = 1 if arch.startswith("gfx9") else 2
    device = Device(
        vendor="amd",
        name=card.name or f"AMD {arch}",
        arch=arch,
        matrix_units=matrix_units(arch),
        multiprocessors=driver.attribute(_MULTIPROCESSORS),
        shared_bytes=shared_bytes,
        memory_bus_bits=driver.attribute(_MEMORY_BUS_BITS),
        memory_bytes=card.total_memory,
        cache_bytes=max(driver.attribute(_L2_BYTES), _INFINITY_CACHE_MB.get(arch, 0) * 2**20),
        warp_size=driver.attribute(_WARP_SIZE),
        multiprocessor_shared_bytes=compute_units * shared_bytes,
        multiprocessor_threads=driver.attribute(_MULTIPROCESSOR_THREADS),
        clock_mhz=driver.attribute(_CLOCK_KHZ) // 1000,
        memory_clock_mhz=driver.attribute(_MEMORY_CLOCK_KHZ) // 1000,
    )
    return GpuBackend(driver, device, index)
