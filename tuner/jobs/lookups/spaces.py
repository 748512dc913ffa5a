"""The spaces that a user passes, by which entries of their own kernels and programs are judged."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tuner.core.errors import UsageError
from tuner.core.target import read_users_space
from tuner.families import built_ins
from tuner.families.family import Family
from tuner.families.user import read_kernel
from tuner.jobs.program.spec import ProgramSpec, read_spec


@dataclass(frozen=True)
class Spaces:
    families: dict[str, Family]  # with the built-in ones
    programs: dict[str, ProgramSpec]


def read_spaces(paths: Iterable[Path]) -> Spaces:
    spaces = Spaces(dict(built_ins()), {})
    for path in {path.resolve(): path for path in paths}.values():
        if "command" in (space := read_users_space(path)).targets:
            spec = read_spec(space, will_run=False)
            name, is_taken = spec.name, spec.name in spaces.programs
            spaces.programs[name] = spec
        else:
            kernel = read_kernel(path)
            name, is_taken = kernel.name, kernel.name in spaces.families
            spaces.families[name] = kernel
        if is_taken:
            raise UsageError(f"{path} is a second space for {name}; give only one of them")
    return spaces
