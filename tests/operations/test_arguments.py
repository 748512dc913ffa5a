import ctypes
import subprocess

import pytest

from tuner.backends.arguments import Arguments, struct_fields
from tuner.core.paths import shipped
from tuner.core.problem import Problem
from tuner.operations import OPERATIONS
from tuner.operations.forward import AttentionArgs
from tuner.store.files import from_plain


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_python_and_the_kernels_agree_on_every_field(operation):
    struct = operation.arguments
    name = struct.__name__
    lines = [
        '#include "common/backward_args.h"',
        f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});",
    ]
    for field, _ in struct_fields(struct):
        place = getattr(struct, field)
        lines.append(f"static_assert(__builtin_offsetof({name}, {field}) == {place.offset});")
        lines.append(f"static_assert(sizeof({name}::{field}) == {place.size});")
    command = ["g++", "-std=c++17", "-fsyntax-only", "-w", "-I", shipped("kernels"), "-xc++", "-"]
    compiled = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert (compiled.returncode, compiled.stderr) == (0, "")


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_every_operand_has_its_pointer(operation):
    pointers = {
        name for name, kind in struct_fields(operation.arguments) if kind is ctypes.c_void_p
    }
    operands = {operand.name for operand in (*operation.read, *operation.written)}
    assert pointers == operands | {"workspace"}


def test_a_problem_that_was_read_from_a_file_is_packed_like_any_other():
    problem = Problem(2, 4, 64, 32)
    read = from_plain(problem.stated(), Problem)  # its defaults stay on the class
    first, second = (Arguments(AttentionArgs, one, 0.5, {}).pack() for one in (problem, read))
    assert first == second
