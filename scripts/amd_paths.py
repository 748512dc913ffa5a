"""Finds the instructions that a wave usually executes, without running them.

A kernel holds much that seldom runs: the edges of the band, unaligned masks, padding, a rescaled
output. The usual path is taken to be the shortest one that still does all the work, which is the
products, the barriers and the copies. Scalar constants are followed along it, so a loop with a
fixed count turns that often, and a branch on a flag goes the way that the flag was set.
"""

import functools
import operator
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scripts.amd_disassembly import Instruction

Constants = frozenset[tuple[str, int]]  # scalar registers whose values are known

_PRODUCT = re.compile(r"v_(wmma|mfma)")
_WIDE_COPY = re.compile(r"global_(load|store)_(b64|b128|dwordx[24])")
_LOAD = re.compile(r"(global|flat|scratch)_load")
_KEEPS_SCC = re.compile(r"s_(mov|cselect|mul|load|wait|delay|nop|clause|barrier|c?branch|set)")
_ARITHMETIC = {
    **dict.fromkeys(("add", "addk"), operator.add),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_COMPARISONS["lg"] = operator.ne


@dataclass(frozen=True)
class UsualPath:
    start: Sequence[Instruction]  # up to the main loop
    step: Sequence[Instruction]  # one turn of the main loop or, without one, the whole kernel

    def trips_to_memory(self) -> int:
        """How many reads of global memory follow one another before the first product.

        Without a main loop, before the last. A read is one trip later than the latest that the
        wave had waited for when it issued.
        """
        products = [i for i, instruction in enumerate(self.step) if is_product(instruction)]
        barriers = [i for i, instruction in enumerate(self.step) if _is_barrier(instruction)]
        end = (products or barriers)[0 if self.start else -1]  # simt multiplies after a barrier
        trips, in_flight = 0, []
        for instruction in (*self.start, *self.step[:end]):
            if _LOAD.match(instruction.name):
                in_flight.append(trips + 1)
            elif (allowed := _loads_left_in_flight(instruction)) is not None:
                while len(in_flight) > allowed:
                    trips = max(trips, in_flight.pop(0))
        return trips


def is_product(instruction: Instruction) -> bool:
    return bool(_PRODUCT.match(instruction.name))


def usual_path(instructions: Sequence[Instruction]) -> UsualPath:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 20_000))
    blocks = _basic_blocks(instructions)
    loops = _loops(blocks)
    with_barriers = [head for head in loops if any(blocks[at].barriers for at in loops[head])]
    main = max(with_barriers, key=lambda head: len(loops[head]), default=None)

    @functools.cache
    def best(address: int, known: Constants, steps: int) -> _Way | None:
        """From here to the end. The main loop begins twice, so that the way holds a turn."""
        block, values = blocks[address], dict(known)
        for instruction in block.instructions:
            _execute(instruction, values)
        following = block.successors_given(values)
        ways = [] if block.successors else [_Way(0, 0, ())]
        for successor in following:
            tested = frozenset(item for item in values.items() if item[0] in live[successor])
            counted_turn = following == (address,)
            if successor == main:
                ways.append(best(successor, tested, steps + 1) if steps < 2 else None)
            elif counted_turn or address not in loops.get(successor, ()):
                ways.append(best(successor, tested, steps))
        if not (way := max(filter(None, ways), default=None)):
            return None
        brevity = way.brevity - len(block.instructions)
        return _Way(way.work + block.work, brevity, (address, *way.blocks))

    live = _live_registers(blocks)
    way = best(0, frozenset(), 0)
    assert way, "the kernel never ends"

    def along(addresses: Sequence[int]) -> list[Instruction]:
        return [instruction for at in addresses for instruction in blocks[at].instructions]

    if main is None:
        return UsualPath([], along(way.blocks))
    first, second = (i for i, address in enumerate(way.blocks) if address == main)
    return UsualPath(along(way.blocks[:first]), along(way.blocks[first:second]))


class _Way(NamedTuple):
    """The greater of two is the more usual."""

    work: int
    brevity: int  # the negated count of instructions
    blocks: tuple[int, ...]


@dataclass(frozen=True)
class _Block:
    instructions: Sequence[Instruction]
    successors: tuple[int, ...]  # where a branch is taken comes first

    @property
    def barriers(self) -> int:
        return sum(map(_is_barrier, self.instructions))

    @functools.cached_property
    def work(self) -> int:
        # A store to LDS of registers that the same block has only just zeroed clears padding.
        zeroed: set[int] = set()
        work = 0
        for instruction in self.instructions:
            name, operands = instruction.name, instruction.operands
            zeroed.update(map(int, re.findall(r"mov_b\w+ v\[?(\d+)", f"{name} {operands}")))
            if name.startswith(("ds_store", "ds_write")):
                first, last = re.findall(r"[va]\[?(\d+):?(\d*)", operands)[1]
                work += zeroed.isdisjoint(range(int(first), int(last or first) + 1))
            else:
                work += is_product(instruction) or bool(_WIDE_COPY.match(name))
        return work + self.barriers

    def successors_given(self, values: dict[str, int]) -> tuple[int, ...]:
        branch = re.fullmatch(r"s_cbranch_(scc|vcc)(0|1|z|nz)", self.instructions[-1].name)
        if not branch or branch[1] not in values:
            return self.successors
        taken = bool(values[branch[1]]) == (branch[2] in ("1", "nz"))
        return (self.successors[not taken],)


def _is_barrier(instruction: Instruction) -> bool:
    return instruction.name in ("s_barrier", "s_barrier_wait")


def _basic_blocks(instructions: Sequence[Instruction]) -> dict[int, _Block]:
    targets = {instruction.target for instruction in instructions}
    blocks, first = {}, 0
    for end, last in enumerate(instructions, 1):
        following = [instruction.address for instruction in instructions[end : end + 1]]
        if last.name in ("s_branch", "s_endpgm"):
            following = []
        elif last.target is None and targets.isdisjoint(following):
            continue
        taken = [] if last.target is None else [last.target]
        blocks[instructions[first].address] = _Block(instructions[first:end], (*taken, *following))
        first = end
    return blocks


def _loops(blocks: dict[int, _Block]) -> dict[int, set[int]]:
    """The blocks of each loop, by the one that a depth-first search meets first."""
    loops: dict[int, set[int]] = {}
    seen: set[int] = set()

    def visit(address: int, ancestors: frozenset[int]) -> set[int]:
        """Returns the ancestors to which there is a way back."""
        seen.add(address)
        heads = set()
        for successor in blocks[address].successors:
            if successor in ancestors:
                heads.add(successor)
            elif successor not in seen:
                heads |= visit(successor, ancestors | {successor})
            else:
                heads |= {head for head in ancestors if successor in loops.get(head, ())}
        for head in heads:
            loops.setdefault(head, set()).add(address)
        return heads - {address}

    visit(0, frozenset({0}))
    return loops


def _live_registers(blocks: dict[int, _Block]) -> dict[int, set[str]]:
    """For each block, the scalar registers on which a later branch may depend."""
    live: dict[int, set[str]] = {address: set() for address in blocks}
    changed = True
    while changed:
        changed = False
        for address, block in reversed(blocks.items()):
            needed = set().union(*(live[successor] for successor in block.successors))
            for instruction in reversed(block.instructions):
                if not needed.isdisjoint(written := set(_written(instruction))):
                    needed -= written
                    if instruction.name.startswith("s_"):
                        needed |= {*_registers(instruction.operands), "scc"}
                needed.update(re.findall("s_cbranch_(scc|vcc)", instruction.name))
            changed |= needed != live[address]
            live[address] = needed
    return live


def _execute(instruction: Instruction, values: dict[str, int]) -> None:
    """Follows the few scalar instructions of which counters and flags are made."""

    def value(operand: str) -> int | None:
        if operand.startswith("exec"):
            return -1
        if re.fullmatch(r"-?\d+|0x[\da-f]+", operand):
            bits = 16 if re.match(r"s_(movk|addk|cmpk).*_i32", instruction.name) else 32
            return (int(operand, 0) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        return values.get(next(_registers(operand), ""))

    operands = instruction.operands.split(", ")
    scalar = re.fullmatch(r"s_(\w+?)(?:_co)?_([biu])(?:32|64)", instruction.name)
    operation, inputs = (scalar[1], [*map(value, operands)][-2:]) if scalar else ("", [None])
    results: dict[str, int | None] = dict.fromkeys(_written(instruction))
    if operation in ("mov", "movk"):
        results = dict.fromkeys(results, inputs[-1])
    elif operation == "cselect" and "scc" in values:
        results = dict.fromkeys(results, inputs[not values["scc"]])
    elif None not in inputs and operation in _ARITHMETIC:
        results = dict.fromkeys(results, _ARITHMETIC[operation](*inputs)) | {"scc": None}
    elif None not in inputs and operation.startswith("cmp"):
        numbers = [number % 2**32 if scalar[2] == "u" else number for number in inputs]
        results["scc"] = _COMPARISONS[operation[-2:]](*numbers)
    for register, result in results.items():
        values.pop(register, None)
        if result is not None:
            values[register] = result


def _written(instruction: Instruction) -> Iterator[str]:
    name = instruction.name
    if name.startswith("s_") and not _KEEPS_SCC.match(name):
        yield "scc"
    if not name.startswith(("s_cmp", "s_bitcmp", "v_cmpx")):
        has_carry = name.startswith("v_") and re.search("_co_|mad_[iu]64|div_scale", name)
        yield from _registers(" ".join(instruction.operands.split(", ")[: 2 if has_carry else 1]))


def _registers(text: str) -> Iterator[str]:
    for single, first, last in re.findall(r"\b(s\d+|vcc)|\bs\[(\d+):(\d+)\]", text):
        yield from [single] if single else (f"s{n}" for n in range(int(first), int(last) + 1))


def _loads_left_in_flight(instruction: Instruction) -> int | None:
    if instruction.name == "s_wait_loadcnt":
        return int(instruction.operands, 0)
    if instruction.name == "s_wait_loadcnt_dscnt":
        return int(instruction.operands, 0) >> 8
    count = re.search(r"vmcnt\((\d+)\)", instruction.operands)
    return int(count[1]) if count else None
