"""Builds warp_rows.cu with nvcc, once for each config, and calls it. It needs a CUDA toolkit."""

import ctypes
import functools
from pathlib import Path

import torch
from torch.utils import cpp_extension


@functools.cache
def _launcher(dim, warps):
    # PyTorch keeps the library on the disk, where the measuring process finds it.
    library = cpp_extension.load(
        f"warp_rows_{dim}_{warps}",
        [str(Path(__file__).with_name("warp_rows.cu"))],
        extra_cuda_cflags=[f"-DDIM={dim}", f"-DWARPS={warps}"],
        is_python_module=False,
    )
    launch = ctypes.CDLL(library).launch
    sizes = (ctypes.c_longlong, ctypes.c_int, ctypes.c_int)
    launch.argtypes = (*[ctypes.c_void_p] * 4, *sizes, ctypes.c_float, ctypes.c_void_p)
    return launch


def attention(query, key, value, *, config, scale):
    batch, heads, q_len, dim = query.shape
    output = torch.empty_like(query)
    addresses = [tensor.data_ptr() for tensor in (query, key, value, output)]
    stream = torch.cuda.current_stream().cuda_stream
    launch = _launcher(dim, config["warps"])
    if status := launch(*addresses, batch * heads * q_len, q_len, key.shape[2], scale, stream):
        raise RuntimeError(f"the launch failed with CUDA error {status}")
    return output
