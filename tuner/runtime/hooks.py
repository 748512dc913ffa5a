"""Makes `import tuner` enough for PyTorch and Transformers to know us, and imports neither."""

import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def register_with_pytorch() -> None:
    """A saved `torch.export` program names our operators."""
    _after_import("torch", lambda: importlib.import_module("tuner.runtime.operators"))


def register_with_transformers() -> None:
    """Adds `attn_implementation="tuner"`."""
    _after_import("transformers.modeling_utils", _register)


def _register() -> None:
    try:
        importlib.import_module("tuner.runtime.huggingface")
    except (ImportError, AttributeError) as error:  # must not break the application's import
        message = f'attention-tuner: attn_implementation="tuner" needs Transformers 5.4 ({error})'
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _after_import(name: str, callback: Callable[[], object]) -> None:
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    """A finder that lets the others find the module, and adds the callback to its loading."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self._callback()

        spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
