"""Defers start-up work that most runs never need: compiling patterns, and importing modules."""

import re
import sys
from importlib.util import find_spec, module_from_spec
from threading import RLock
from typing import Any, cast


def defer_package_init(name: str) -> None:
    """Register the package ``name``, and run its ``__init__`` only when an attribute is read.

    Its modules can then be imported alone. They must not rely on a side effect of ``__init__``.
    """
    if name not in sys.modules and (spec := find_spec(name)) and (loader := spec.loader):
        package, lock, is_started = module_from_spec(spec), RLock(), False

        def load_attribute(attribute: str) -> Any:
            nonlocal is_started
            # Other threads wait for `__init__`, whose own imports of modules reenter here.
            with lock:
                if not is_started:
                    is_started = True
                    loader.exec_module(package)
            if attribute not in vars(package):
                raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
            return vars(package)[attribute]

        vars(package)["__getattr__"] = load_attribute
        sys.modules[name] = package


class _LazyPattern:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self.pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> Any:
        value = getattr(re.compile(self.pattern, self._flags), name)
        # Later lookups find the instance attribute, and do not call this method.
        setattr(self, name, value)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazyPattern, (self.pattern, self._flags)


def defer_regex[Text: (str, bytes)](pattern: Text, flags: int = 0) -> re.Pattern[Text]:
    """Like ``re.compile``, for a module's constants.

    Call the methods of the result: the functions of ``re`` do not accept it.
    """
    return cast("re.Pattern[Text]", _LazyPattern(pattern, flags))
