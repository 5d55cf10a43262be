"""Learning which code a step runs, and what the user's code calls, as Python's profiler does.

Debuggers and coverage use the other hook, `sys.settrace`, so they go on working.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from machin.capture import purity
from machin.capture.refusal import Uncapturable

_USER, _PLAIN, _PURE, _DISTRIBUTION, _IMPURE, _IMPORT = range(6)
_DECORATORS = ("torch._compile", "torch._dynamo.eval_frame", "torch.utils._contextlib")


class Calls:
    """Reports the calls in one thread, each before it has any effect.

    Args:
        is_watching: Whether the code at hand counts.
        on_user_code: Is given the frame of each function of the user's, at its first call.
        on_distribution: The same for the functions of `torch.distributions`.
        on_effect: Is told why a call from the user's code may have a side effect.
    """

    def __init__(
        self,
        is_watching: Callable[[], object],
        on_user_code: Callable[[FrameType], None],
        on_distribution: Callable[[FrameType], None],
        on_effect: Callable[[str], None],
    ) -> None:
        self._is_watching, self._on_effect = is_watching, on_effect
        self._listeners = {_USER: on_user_code, _DISTRIBUTION: on_distribution}
        self._kinds: dict[int, int] = {}  # by the id of a frame's globals
        self._seen: set[tuple[int, int]] = set()
        self._alive: list[object] = []  # so that no id is used again
        self._ignored: tuple[FrameType, tuple[str, ...]] | None = None  # until this event there
        self._error: BaseException | None = None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function, and report. Another profiler misses this call."""
        other: Any = sys.getprofile()
        if not (other is None or callable(other) or hasattr(other, "enable")):
            raise Uncapturable("a profiler hides which code it runs")
        sys.setprofile(self._on_event)
        try:
            result = function(*args)
            is_complete = sys.getprofile() == self._on_event
        finally:
            sys.setprofile(other if callable(other) else None)
            if not (other is None or callable(other)):  # cProfile, before Python 3.12
                other.enable()
        if not is_complete:  # the function has caught the error, which ended the reports
            raise self._error or Uncapturable("it starts a profiler")
        return result

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            if self._ignored is not None:
                if frame is self._ignored[0] and event in self._ignored[1]:
                    self._ignored = None
            elif event == "call":
                if (kind := self._kind_of(frame)) not in (_PURE, _PLAIN) and self._is_watching():
                    self._on_call(frame, kind)
            elif event == "c_call" and self._kind_of(frame) == _USER:
                self._on_builtin(frame, argument)
        except BaseException as error:
            self._error = error
            raise

    def _on_builtin(self, frame: FrameType, function: Any) -> None:
        if self._is_watching() and not purity.is_pure_builtin(function):
            self._on_effect(f"it calls {purity.name_of_builtin(function)}")
            self._ignored = frame, ("c_return", "c_exception")

    def _on_call(self, frame: FrameType, kind: int) -> None:
        if kind == _IMPORT:
            self._ignored = frame, ("return",)
        elif kind == _IMPURE:
            caller = frame.f_back
            while caller is not None and self._kind_of(caller) == _PLAIN:
                caller = caller.f_back
            if caller is not None and self._kind_of(caller) == _USER:
                name = f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}"
                is_environ = name.startswith("os._Environ.")
                self._on_effect("it uses os.environ" if is_environ else f"it calls {name}")
                self._ignored = frame, ("return",)
        elif (key := (id(frame.f_code), id(frame.f_globals))) not in self._seen:
            self._seen.add(key)
            self._alive.append(frame.f_code)
            self._listeners[kind](frame)

    def _kind_of(self, frame: FrameType) -> int:
        if (kind := self._kinds.get(id(frame.f_globals))) is None:
            kind = self._kinds[id(frame.f_globals)] = _kind_of_module(frame.f_globals)
            self._alive.append(frame.f_globals)
        return kind


def unprofiled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that runs no code of the user's. That is much quicker without reports."""
    if not callable(profiler := sys.getprofile()):  # there is none, or it is cProfile's
        return function(*args, **kwargs)
    sys.setprofile(None)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setprofile(profiler)


def _kind_of_module(namespace: dict[str, Any]) -> int:
    if not purity.is_library(namespace):
        return _USER
    name = namespace["__name__"]
    if name.startswith(("importlib._bootstrap", "_frozen_importlib")):
        return _IMPORT
    if name.startswith("torch.distributions."):
        return _DISTRIBUTION
    if purity.is_plain_module(name) or name in _DECORATORS:
        return _PLAIN
    return _PURE if purity.is_pure_module(name) else _IMPURE
