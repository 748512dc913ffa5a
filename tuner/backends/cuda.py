"""NVIDIA GPUs: the driver and the facts."""

import re

import torch

from tuner.backends.gpu import GpuBackend
from tuner.backends.launcher import Driver
from tuner.core.device import Device

# Values of CUdevice_attribute.
_CLOCK_KHZ = 13
_MEMORY_CLOCK_KHZ = 36
_MEMORY_BUS_BITS = 37
_MULTIPROCESSOR_SHARED_BYTES = 81
_BLOCK_SHARED_BYTES = 97

# The sm_75 cards built on TU116 and TU117 have no tensor cores, and only their names say so.
_NO_TENSOR_CORES = re.compile(r"GTX 16|\bMX ?[45]50|\bT(400|500|550|600|1000|1200|2000)\b|CMP 30")


def matrix_units(name: str, sm: int) -> str:
    """The best matrix instruction that the kernels can use; Volta's is not among them."""
    if sm < 75 or (sm == 75 and _NO_TENSOR_CORES.search(name)):
        return "none"
    return "wgmma" if sm == 90 else "mma"


def open_gpu(index: int) -> GpuBackend:
    card = torch.cuda.get_device_properties(index)
    driver = Driver("libcuda.so.1", hip=False, index=index)
    sm = 10 * card.major + card.minor
    device = Device(
        vendor="nvidia",
        name=card.name,
        arch=f"sm_{sm}",
        matrix_units=matrix_units(card.name, sm),
        multiprocessors=card.multi_processor_count,
        shared_bytes=driver.attribute(_BLOCK_SHARED_BYTES),
        memory_bus_bits=driver.attribute(_MEMORY_BUS_BITS),
        memory_bytes=card.total_memory,
        cache_bytes=card.L2_cache_size,
        multiprocessor_shared_bytes=driver.attribute(_MULTIPROCESSOR_SHARED_BYTES),
        multiprocessor_threads=card.max_threads_per_multi_processor,
        clock_mhz=driver.attribute(_CLOCK_KHZ) // 1000,
        memory_clock_mhz=driver.attribute(_MEMORY_CLOCK_KHZ) // 1000,
    )
    return GpuBackend(driver, device, index)
