"""Real GPUs as the back ends describe them, from their makers' data sheets."""

from tuner.core.device import Device

_KB, _MB, _GB = 2**10, 2**20, 2**30

# Shared memory a block and a multiprocessor, in KB, and threads a multiprocessor.
_LIMITS = {
    "sm_52": (48, 96, 2048),
    "sm_61": (48, 96, 2048),
    "sm_70": (96, 96, 2048),
    "sm_75": (64, 64, 1024),
    "sm_80": (163, 164, 2048),
    "sm_86": (99, 100, 1536),
    "sm_87": (163, 164, 1536),
    "sm_89": (99, 100, 1536),
    "sm_90": (227, 228, 2048),
    "sm_100": (227, 228, 2048),
    "sm_120": (99, 100, 1536),
    "sm_121": (99, 100, 1536),
    "gfx90a": (64, 64, 2048),
    "gfx942": (64, 64, 2048),
    "gfx950": (160, 160, 2048),
}
_RDNA_LIMITS = (64, 128, 2048)  # a multiprocessor is a pair of compute units


def _gpu(name, arch, units, multiprocessors, bus_bits, memory_gb, cache_mb, mhz, memory_mhz):
    block_kb, multiprocessor_kb, threads = _LIMITS.get(arch, _RDNA_LIMITS)
    return Device(
        vendor="nvidia" if arch.startswith("sm_") else "amd",
        name=name,
        arch=arch,
        matrix_units=units,
        multiprocessors=multiprocessors,
        shared_bytes=block_kb * _KB,
        memory_bus_bits=bus_bits,
        memory_bytes=memory_gb * _GB,
        cache_bytes=int(cache_mb * _MB),
        warp_size=64 if arch.startswith("gfx9") else 32,
        multiprocessor_shared_bytes=multiprocessor_kb * _KB,
        multiprocessor_threads=threads,
        clock_mhz=mhz,
        memory_clock_mhz=memory_mhz,
    )


GTX_980 = _gpu("NVIDIA GeForce GTX 980", "sm_52", "none", 16, 256, 4, 2, 1216, 3505)
GTX_1080 = _gpu("NVIDIA GeForce GTX 1080", "sm_61", "none", 20, 256, 8, 2, 1733, 5005)
V100 = _gpu("Tesla V100-SXM2-16GB", "sm_70", "none", 80, 4096, 16, 6, 1530, 877)
GTX_1650_TI = _gpu("NVIDIA GeForce GTX 1650 Ti", "sm_75", "none", 16, 128, 4, 1, 1485, 6001)
T4 = _gpu("Tesla T4", "sm_75", "mma", 40, 256, 15, 4, 1590, 5001)
A100 = _gpu("NVIDIA A100-SXM4-80GB", "sm_80", "mma", 108, 5120, 80, 40, 1410, 1593)
RTX_3090 = _gpu("NVIDIA GeForce RTX 3090", "sm_86", "mma", 82, 384, 24, 6, 1695, 9751)
RTX_4090 = _gpu("NVIDIA GeForce RTX 4090", "sm_89", "mma", 128, 384, 24, 72, 2520, 10501)
H100 = _gpu("NVIDIA H100 80GB HBM3", "sm_90", "wgmma", 132, 5120, 79, 50, 1980, 2619)
H200 = _gpu("NVIDIA H200", "sm_90", "wgmma", 132, 6016, 140, 60, 1980, 3201)
B200 = _gpu("NVIDIA B200", "sm_100", "mma", 148, 7680, 179, 126, 1965, 3996)
RTX_5090 = _gpu("NVIDIA GeForce RTX 5090", "sm_120", "mma", 170, 512, 32, 96, 2407, 14001)

MI210 = _gpu("AMD Instinct MI210", "gfx90a", "mfma", 104, 4096, 64, 8, 1700, 1600)
MI300X = _gpu("AMD Instinct MI300X", "gfx942", "mfma", 304, 8192, 192, 256, 2100, 1300)
RX_6800 = _gpu("AMD Radeon RX 6800", "gfx1030", "none", 30, 256, 16, 128, 2105, 1000)
RX_7900_XTX = _gpu("AMD Radeon RX 7900 XTX", "gfx1100", "wmma", 48, 384, 24, 96, 2500, 1249)
RX_7800_XT = _gpu("AMD Radeon RX 7800 XT", "gfx1101", "wmma", 30, 256, 16, 64, 2430, 1218)
RADEON_8060S = _gpu("AMD Radeon 8060S Graphics", "gfx1151", "wmma", 20, 256, 96, 32, 2900, 1000)
RX_9070_XT = _gpu("AMD Radeon RX 9070 XT", "gfx1201", "wmma", 32, 256, 16, 64, 2970, 1258)

GPUS = tuple(value for value in list(globals().values()) if isinstance(value, Device))

# These take the code paths of the cards above, so they are not compiled for or emulated again. The
# NVIDIA figures are what their owners' deviceQuery prints, and not what the cards can do.
AGX_ORIN = _gpu("Orin", "sm_87", "mma", 16, 128, 30, 4, 1300, 1300)
GB10 = _gpu("NVIDIA GB10", "sm_121", "mma", 48, 256, 120, 24, 2418, 8533)
RTX_4070_LAPTOP = _gpu(
    "NVIDIA GeForce RTX 4070 Laptop GPU", "sm_89", "mma", 36, 128, 8, 32, 1230, 8001
)
MI355X = _gpu("AMD Instinct MI355X", "gfx950", "mfma", 256, 8192, 288, 256, 2400, 2000)
RX_6700_XT = _gpu("AMD Radeon RX 6700 XT", "gfx1031", "none", 20, 192, 12, 96, 2581, 1000)
RADEON_780M = _gpu("AMD Radeon 780M", "gfx1103", "wmma", 6, 128, 4, 2, 2700, 2800)
