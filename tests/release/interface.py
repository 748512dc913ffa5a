"""Describes the names, flags and fields that the product offers, as plain values."""

import inspect
from collections import defaultdict
from pathlib import Path

import click

import tuner
from tests.release import product

# The keys of these objects are data, such as a kernel's parameters, and not fields.
_KEYED_BY_DATA = {"backends", "compilers", "config", "default_workload", "families", "taken"}
# What these hold depends on the machine, its load or the winner, so only their presence is noted.
_VARYING = (
    *("config.*", ".notes", "machine.tune_owner", "machine.compiler_errors"),
    *("machine.hardware.driver_cuda", "faults[].stops"),
)
_TYPES = (type(None), bool, int, float, str, Path, list, dict)


def functions():
    return {
        name: [_argument(p) for p in inspect.signature(function).parameters.values()]
        for name in tuner.__all__
        if callable(function := getattr(tuner, name))
    }


def _argument(parameter):
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return {"name": parameter.name, "kind": parameter.kind.name, "default": default}


def commands():
    main = product.programs()["tune"]
    root = click.Context(main, **main.context_settings)
    found = {"tune": _command(root)}
    for name in main.list_commands(root):
        found[f"tune {name}"] = _command(click.Context(main.get_command(root, name), root))
    return found


def _command(context):
    parameters = context.command.get_params(context)
    options = [p for p in parameters if isinstance(p, click.Option)]
    return {
        "arguments": [_parameter(p) for p in parameters if p not in options],
        "flags": {flag: _parameter(p) for p in options for flag in (*p.opts, *p.secondary_opts)},
    }


def _parameter(parameter):
    numbers = {click.types.IntParamType: "integer", click.types.FloatParamType: "float"}
    kinds = (name for kind, name in numbers.items() if isinstance(parameter.type, kind))
    return {
        "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
        "number": next(kinds, None),
        "choices": list(getattr(parameter.type, "choices", ())),
        "repeatable": parameter.multiple,
        "required": parameter.required,
    }


def fields(value):
    """The types at each path, such as `winners[].kernel`, of a JSON document or of an object."""
    found = defaultdict(set)
    for path, kind in _walk(value, ""):
        found[path.removeprefix(".")].add(kind)
    return {path: sorted(kinds) for path, kinds in found.items()}


def _walk(value, path):
    if path.endswith(_VARYING):
        yield path, "any"
        return
    value = list(value) if isinstance(value, tuple) else value
    kind = next((kind for kind in _TYPES if isinstance(value, kind)), object)
    yield path, kind.__name__
    if kind is list:
        parts = [("[]", item) for item in value]
    elif kind is dict:
        is_data = path.rpartition(".")[2] in _KEYED_BY_DATA
        parts = [(".*" if is_data else f".{name}", item) for name, item in value.items()]
    elif kind is object and type(value).__module__.startswith("tuner."):
        parts = [(f".{name}", getattr(value, name)) for name in dir(value) if name[0] != "_"]
    else:
        parts = []
    for step, part in parts:
        yield from _walk(part, path + step)
