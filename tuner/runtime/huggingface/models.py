"""What happens when a model chooses the name, and what can be learned from its code."""

import dis
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import transformers
from packaging.version import Version
from torch.utils._pytree import tree_leaves

NAME = "tuner"
OLDEST_TRANSFORMERS = (5, 4)

# A row of padding may see no key. Most models never read such a row, but these pool it, convolve
# it or attend to it, so their real rows depend on what eager attention leaves there.
_READ_PADDING = tuple(
    f"transformers.models.{package}."
    for package in (
        *("blt", "diffusion_gemma", "recurrent_gemma"),
        *("pe_audio", "pe_audio_video", "pe_video"),
    )
)
_MARK = "_attention_tuner_reads_padding"


class ModelRefused(ValueError):
    def __init__(self, reason: str, way_out: str = 'Use attn_implementation="eager"') -> None:
        super().__init__(f'attn_implementation="{NAME}": {reason}. {way_out}.')


def watch_models(base: Any) -> None:
    """Transformers has no hook for building a model or for its choice of implementation.

    Loading and switching both pass through one method, and every constructor ends in another.
    """
    check, finish = base.get_correct_attn_implementation, base.post_init

    @functools.wraps(check)
    def checked(model: Any, *arguments: Any, **keywords: Any) -> str:
        name = check(model, *arguments, **keywords)
        _mark_if_it_reads_padding(model)  # it may have been built before `import tuner`
        return _admit(type(model)) if name == NAME else name

    @functools.wraps(finish)
    def finished(model: Any, *arguments: Any, **keywords: Any) -> None:
        finish(model, *arguments, **keywords)
        _mark_if_it_reads_padding(model)

    base.get_correct_attn_implementation, base.post_init = checked, finished


def _mark_if_it_reads_padding(model: Any) -> None:
    """A layer's own class does not tell: the rows that PE Audio pools are a ModernBERT's."""
    if any(base.__module__.startswith(_READ_PADDING) for base in type(model).__mro__):
        for module in model.modules():
            setattr(module, _MARK, True)


def padding_is_read(layer: Any) -> bool:
    """Whether the layer is part of a model whose real rows depend on its rows of padding."""
    return getattr(layer, _MARK, False)


def _admit(kind: Any) -> str:
    """The implementation that a model of this class gets when it asks for ours."""
    if Version(transformers.__version__).release < OLDEST_TRANSFORMERS:
        raise ModelRefused(
            f"it needs Transformers 5.4 or later, and this is {transformers.__version__}",
            'Upgrade Transformers, or use attn_implementation="sdpa" with tuner.patch()',
        )
    for module in _modules(kind):
        for table in vars(module).values():
            # Some models look their attention layer's class up by the implementation's name.
            if isinstance(table, dict) and inspect.isclass(table.get("eager")):
                table.setdefault(NAME, table["eager"])
    source = _source(sys.modules.get(kind.__module__))
    if not source or "ALL_ATTENTION_FUNCTIONS" in source or kind._can_set_attn_implementation():
        return NAME
    name = NAME
    message = (
        f"attention-tuner: {kind.__module__} has attention layers that do not call Transformers' "
        'attention interface. They run their own code, as under "eager".'
    )
    if "_attn_implementation" in source:  # code that chooses its path by name has none for ours
        name = "eager"
        message += " So does the rest of the model, since that file reads _attn_implementation."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return name


def _modules(kind: type) -> list[ModuleType]:
    return [sys.modules[base.__module__] for base in kind.__mro__ if base.__module__ in sys.modules]


def _source(module: ModuleType | None) -> str:
    try:
        return inspect.getsource(module) if module else ""
    except (OSError, TypeError):  # typed at a prompt
        return ""


@functools.cache
def eager_function(layer: type) -> Callable[..., Any] | None:
    """The function that a layer of this class calls under "eager", if its methods name just one."""
    for base in layer.__mro__:
        methods = [inspect.unwrap(m) for m in vars(base).values() if inspect.isfunction(m)]
        named = [
            method.__globals__.get(name)
            for method in filter(inspect.isfunction, methods)
            for name in method.__code__.co_names
            if "eager" in name
        ]
        if functions := set(filter(inspect.isfunction, named)):
            return functions.pop() if len(functions) == 1 else None
    return None


@functools.cache
def eager_keywords(layer: type) -> frozenset[str]:
    """What a layer's eager function reads: parameters that it uses, and keys of its `**kwargs`."""
    if (function := eager_function(layer)) is None:
        return frozenset()
    code = inspect.unwrap(function).__code__
    used = tree_leaves([instruction.argval for instruction in dis.get_instructions(code)])
    offered = {*inspect.signature(function).parameters, *code.co_consts}
    return frozenset(name for name in used if isinstance(name, str) and name in offered)


@functools.cache
def knows_other_attention(layer: type) -> bool:
    """Whether a layer's code claims support for more than "eager", or tests for that name."""
    return any(
        re.search(r"([=!]=|in) *[(\[{]?[\"']eager", _source(module))
        or any(
            vars(kind).get(claim)
            for kind in filter(inspect.isclass, vars(module).values())
            for claim in ("_supports_sdpa", "_supports_flash_attn", "_supports_attention_backend")
        )
        for module in _modules(layer)
    )
