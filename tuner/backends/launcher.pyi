from collections.abc import Callable, Sequence
from typing import Any

class MissingEntry(RuntimeError): ...

class Driver:
    def __init__(self, library: str, hip: bool, index: int) -> None: ...
    def attribute(self, id: int, /) -> int: ...
    def load_module(self, code: bytes, /) -> int: ...
    def find_function(self, module: int, name: str, shared_bytes: int, /) -> int: ...
    def resident_blocks(self, function: int, threads: int, shared_bytes: int, /) -> int: ...

class Stopwatch:
    def __init__(self, driver: Driver, /) -> None: ...
    def time_ms(self, stream: int, enqueue: Callable[[], None], /) -> float: ...

class TensorMap:
    def __init__(
        self,
        pointer_offset: int,
        element_bytes: int,
        sizes: Sequence[int],
        stride_bytes: Sequence[int],
        rows: int,
        width_bytes: int,
        /,
    ) -> None: ...
    def follow(self, axis: int, size_offset: int, strides_offset: int, /) -> None: ...

class Fill:
    def __init__(
        self, tensor: int, axis: int, offset: int, is_stride: bool, factor: int, addend: int, /
    ) -> None: ...

class Launch:
    def __init__(
        self,
        function: int,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        tensor_maps: Sequence[TensorMap],
        integers: Sequence[int],
        cluster: int,
        overlap: bool,
        /,
    ) -> None: ...

def gpu_launcher(
    driver: Driver,
    launches: Sequence[Launch],
    packed: bytes,
    offsets: Sequence[int],
    /,
    fills: Sequence[Fill] = (),
) -> Callable[..., None]: ...
def cpu_launcher(
    launches: Sequence[tuple[int, int]],
    packed: bytes,
    offsets: Sequence[int],
    /,
    fills: Sequence[Fill] = (),
) -> Callable[..., None]: ...
def allocating(
    launch: Callable[..., None],
    stream: Callable[[], int],
    allocators: Sequence[Callable[[], Any] | None],
    /,
) -> Callable[..., Any]: ...
def allocating_all(
    launch: Callable[..., None],
    stream: Callable[[], int],
    allocators: Sequence[Callable[[], Any] | None],
    /,
) -> Callable[..., list[Any]]: ...
def signature_reader(
    types: tuple[type, ...], settings: tuple[Callable[[], object], ...], /
) -> Callable[..., bytes | None]: ...
def bucket_reader(
    types: tuple[type, ...], settings: tuple[Callable[[], object], ...], axes: Sequence[str], /
) -> Callable[..., bytes | None]: ...
