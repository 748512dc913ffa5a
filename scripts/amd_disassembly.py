"""Reads a kernel out of an AMD code object with comgr, the library that hiprtc compiles with."""

import ctypes
import functools
from ctypes import CFUNCTYPE, byref, c_bool, c_char_p, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass

from tuner.backends.rocm import find_library
from tuner.core.errors import TunerError

# Values of comgr's enums.
_EXECUTABLE = 8
_SYMBOL_SIZE, _SYMBOL_ADDRESS = 3, 5


@dataclass(frozen=True)
class Instruction:
    address: int
    name: str
    operands: str
    target: int | None  # where a branch goes

    def __str__(self) -> str:
        operands = self.operands if self.target is None else f"{self.target:x}"
        return f"{self.address:6x}  {self.name} {operands}"


@dataclass(frozen=True)
class MachineCode:
    instructions: tuple[Instruction, ...]
    vector_registers: int  # on CDNA, with the accumulator registers
    scalar_registers: int
    spill_bytes: int


def disassemble(code_object: bytes, entry: str, arch: str) -> MachineCode:
    data = _result("create_data", _EXECUTABLE)
    _call("set_data", data, c_size_t(len(code_object)), code_object)
    symbol = _result("symbol_lookup", data, entry.encode())
    address = _result("symbol_get_info", symbol, _SYMBOL_ADDRESS)
    size = _result("symbol_get_info", symbol, _SYMBOL_SIZE).value
    offset = c_uint64()
    unused = byref(c_uint64()), byref(c_bool())
    _call("map_elf_virtual_address_to_code_object_offset", data, address, byref(offset), *unused)

    kernels = _result("metadata_lookup", _result("get_data_metadata", data), b"amdhsa.kernels")
    count = _result("get_metadata_list_size", kernels).value
    nodes = (_result("index_list_metadata", kernels, c_size_t(i)) for i in range(count))
    kernel = next(node for node in nodes if _field(node, ".name") == entry)
    return MachineCode(
        _decode(code_object[offset.value :][:size], arch),
        vector_registers=int(_field(kernel, ".vgpr_count")),
        scalar_registers=int(_field(kernel, ".sgpr_count")),
        spill_bytes=int(_field(kernel, ".private_segment_fixed_size")),
    )


def _decode(code: bytes, arch: str) -> tuple[Instruction, ...]:
    texts: list[str] = []

    @CFUNCTYPE(c_uint64, c_uint64, c_void_p, c_uint64, c_void_p)
    def read(start: int, buffer: int, size: int, _: object) -> int:
        piece = code[start : start + size]
        ctypes.memmove(buffer, piece, len(piece))
        return len(piece)

    keep = CFUNCTYPE(None, c_char_p, c_void_p)(lambda text, _: texts.append(text.decode()))
    ignore = CFUNCTYPE(None, c_uint64, c_void_p)(lambda *_: None)
    isa = f"amdgcn-amd-amdhsa--{arch}".encode()
    decoder = _result("create_disassembly_info", isa, read, keep, ignore)
    instructions, address = [], 0
    while address < len(code):
        end = address + _result("disassemble_instruction", decoder, c_uint64(address), None).value
        name, _, operands = texts[-1].strip().partition(" ")
        target = None
        if name.startswith(("s_branch", "s_cbranch")):
            # The low half of a branch is a signed count of words from its end.
            target = end + 4 * int.from_bytes(code[address : address + 2], "little", signed=True)
        instructions.append(Instruction(address, name, operands.strip(), target))
        address = end
    return tuple(instructions)


def _field(node: c_uint64, name: str) -> str:
    value = _result("metadata_lookup", node, name.encode())
    text = ctypes.create_string_buffer(256)
    _call("get_metadata_string", value, byref(c_size_t(len(text))), text)
    return text.value.decode()


def _result(function: str, *arguments: object) -> c_uint64:
    """Calls a function whose last argument receives a handle or a number."""
    _call(function, *arguments, byref(result := c_uint64()))
    return result


def _call(function: str, *arguments: object) -> None:
    if status := _comgr()[f"amd_comgr_{function}"](*arguments):
        raise TunerError(f"amd_comgr_{function} failed with status {status}")


@functools.cache
def _comgr() -> ctypes.CDLL:
    return ctypes.CDLL(find_library("amd_comgr"))
