"""Observing the Python side of a trace: which attributes it reads, and whether it writes any."""

import functools
import gc
import logging
import os
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from machin.capture import purity, snapshots
from machin.capture.calls import Calls
from machin.capture.checks import Checks
from machin.capture.guard import ABSENT, Guard
from machin.capture.refusal import Uncapturable
from machin.capture.scopes import IMMUTABLE_TYPE, Scopes

TRACING_LOCK = threading.RLock()  # a trace patches classes
_current: ContextVar["Watch | None"] = ContextVar("watch", default=None)
current = _current.get

_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_INTERNALS = {name for name in dir(nn.Module()) if name.startswith("_")}
_OPAQUE = (Tensor, logging.Logger, logging.LoggerAdapter, type(os.environ))
_CACHED_FUNCTION: Any = type(functools.cache(len))
_MAX_ITEMS, _MAX_NAMED_ITEMS, _MAX_NAMED_BYTES = 10_000, 1_000, 1 << 16


class Watch:
    """Follows attribute reads from one object outwards, and builds the guard from them.

    `variables` holds `(id(vars(obj)), name)` for the floats that enter the graph as tensors.
    They are single numbers of `dtype` on the CPU, which a kernel on any device takes as they are.
    With `strict`, a side effect is refused before it happens.
    """

    def __init__(
        self,
        variables: Collection[tuple[int, str]],
        dtype: torch.dtype = torch.float64,
        strict: bool = False,
    ) -> None:
        self.dtype = dtype
        self.guard = Guard()
        self.checks = Checks(self.guard)
        self.side_effect: str | None = None
        """The first thing that the step does which a graph would do only once, or freeze."""
        self.modes_left: list[tuple[dict[str, Any], bool]] = []
        """The `vars` of each module whose `training` the step leaves changed, and its new value."""
        self.inputs: list[tuple[Any, Callable[[], float]]] = []  # (a tensor's memory, its source)
        self.settled: set[int] = set()  # tensors whose type follows that of others
        self.optimizer_states: dict[int, Any] = {}  # they fill up during the trace
        self._variables = variables
        self._stand_ins: dict[object, Tensor] = {}
        self._objects: dict[int, Any] = {}
        self._followed: dict[int, Any] = {}
        self._classes: set[type] = set()
        self._strict = strict
        self._scopes = Scopes(self)
        self._snapshots: list[tuple[snapshots.Undo, str, bool]] = []
        self._modes: dict[int, tuple[dict[str, Any], bool]] = {}  # as they were before the step
        self._afterwards: list[Callable[[], None]] = []
        self._restore = ExitStack()

    @contextmanager
    def watching(self, owner: object) -> Iterator[None]:
        with self._restore:
            self._restore.callback(self._undo_changes)
            self.follow(owner, type(owner).__name__)
            self._restore.callback(_current.reset, _current.set(self))
            yield
            with self.paused():
                self._scopes.add_imports()
        for action in self._afterwards:
            action()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Inside `watching`: call a function, and also watch what the user's code in it names."""

        def unwatched(action: Callable[[Any], None], argument: Any) -> None:
            with self.paused():
                action(argument)

        for item in filter(callable, (function, *args[1:])):
            unwatched(partial(self.follow, where="the step", named=True), item)
        enter, enter_method = self._scopes.enter, self._scopes.enter_method
        listeners = partial(unwatched, enter), partial(unwatched, enter_method)
        return Calls(current, *listeners, self.note_effect).run(function, *args)

    def note_effect(self, reason: str) -> None:
        """The step is about to do something that a graph would do only once, or freeze."""
        self.side_effect = self.side_effect or reason
        if self._strict:
            raise Uncapturable(reason)

    def keep(self, undo: snapshots.Undo, reason: str, is_cache: bool = False) -> None:
        """Undo a change after the trace, and refuse the step for it.

        An installed package's globals are mostly caches, so a change there is just a side effect.
        """
        self._snapshots.append((undo, reason, is_cache))

    def afterwards(self, action: Callable[..., None], *args: Any) -> None:
        """Put a check off until the trace's own modes and hooks are gone."""
        self._afterwards.append(partial(action, *args))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A block that is neither watched nor traced: its tensors are real."""
        from torch.utils._python_dispatch import _disable_current_modes

        token = _current.set(None)
        try:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                yield
        finally:
            _current.reset(token)

    def variable(self, key: object, read: Callable[[], float]) -> Tensor:
        """A tensor that holds `read()` at every call of the graph."""
        if key not in self._stand_ins:
            with self.paused():
                tensor = self._stand_ins[key] = torch.zeros((), dtype=self.dtype)
                self.settled.add(id(tensor))
                self.inputs.append((tensor.numpy().reshape(1).data, read))  # quick to set
        return self._stand_ins[key]

    def _read(self, obj: Any, name: str, value: Any) -> Any:
        if name.startswith("__") or (name in _MODULE_INTERNALS and isinstance(obj, nn.Module)):
            return value
        cls, own = type(obj), getattr(obj, "__dict__", None)
        is_variable = (id(own), name) in self._variables
        if not self.checks.is_new("read", obj, name) and not is_variable:
            return value
        with self.paused():
            definer = next((base for base in cls.__mro__ if name in vars(base)), None)
            shared = ABSENT if definer is None else vars(definer)[name]
            where, is_librarys = f"{cls.__name__}.{name}", purity.is_library_class(definer or cls)
            if isinstance(shared, types.MemberDescriptorType):  # a slot
                self.checks.attribute(obj, name, where)
                self.follow(value, where)
            elif hasattr(shared, "__set__"):  # a property: its own reads are seen
                if not is_librarys:
                    self._scopes.watch_class_attribute(cls, name)
            elif own is not None and name in own:
                if is_variable and isinstance(own[name], int | float):
                    return self.variable((id(own), name), partial(own.get, name, shared))
                self.checks.entry(own, name, where)
                self.follow(own[name], where)
            elif not (is_librarys and name.startswith("_") and hasattr(shared, "__get__")):
                if own is not None:
                    self.checks.entry(own, name, where)
                if not hasattr(shared, "__get__"):
                    self.follow(shared, where)
                self._scopes.watch_class_attribute(cls, name)
        return value

    def follow(self, value: Any, where: str, named: bool = False, is_cache: bool = False) -> None:
        """Watch what a value holds.

        Args:
            value: Something that the step has reached.
            where: What messages call it.
            named: The user's code names it, but may not use it.
            is_cache: As for `keep`.
        """
        if isinstance(value, snapshots.GENERATORS) and not named:
            raise Uncapturable(f"it uses the random generator {where}")
        if id(value) in self._followed or value is ABSENT or isinstance(value, _OPAQUE):
            return
        self._followed[id(value)] = value
        follow = partial(self.follow, where=where, named=named, is_cache=is_cache)
        if isinstance(value, Iterator):
            self.note_effect(f"it uses the iterator or file {where}")
        if isinstance(value, snapshots.GENERATORS):
            self.keep(snapshots.of_generator(value), f"it uses the random generator {where}")
        elif isinstance(value, np.ndarray):
            self._follow_array(value, where, named)
        elif isinstance(value, dict | list | tuple | set | deque | bytearray):
            for item in self._watch_container(value, where, named, is_cache):
                follow(item)
            self._scopes.add(type(value))
            if getattr(value, "__dict__", None):
                self._scopes.add(value)
        elif isinstance(value, type | types.ModuleType | types.FunctionType):
            self._scopes.add(value)
        elif (parts := self._parts_of(value)) is not None:
            for part in parts:
                follow(part)
        elif type(value).__flags__ & IMMUTABLE_TYPE:
            if isinstance(getattr(value, "__dict__", None), dict):
                self._scopes.add(value)
        elif not (named and type(value).__module__.startswith("torch.utils.tensorboard")):
            self._objects[id(value)] = value
            if isinstance(own := getattr(value, "__dict__", None), dict):
                reason = f"it stores a tensor in {type(value).__name__}, as cached_property does"
                self.keep(snapshots.of_stored_fakes(own), reason)
            self._scopes.add(type(value))
            self._spy_on(type(value))
            if isinstance(value, nn.Module):
                self._follow_module(value)

    def _parts_of(self, value: Any) -> list[Any] | None:
        """What one of Python's own wrappers holds, or None for any other value."""
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, types.BuiltinMethodType):  # such as `losses.append`
            owner = value.__self__
            return [owner] if isinstance(owner, list | dict | set | deque | Iterator) else []
        if isinstance(value, types.SimpleNamespace):
            return [vars(value)]
        if isinstance(value, types.MappingProxyType):
            return gc.get_referents(value)
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, partial):
            called = value.func  # no profiler sees a call from C to C
            if isinstance(called, types.BuiltinFunctionType) and not purity.is_pure_builtin(called):
                self.note_effect(f"it calls {purity.name_of_builtin(called)}")
            return [called, value.args, value.keywords]
        if isinstance(value, _CACHED_FUNCTION):
            self.keep(snapshots.of_cache(value), "it fills a cache")
            return [value.__wrapped__]
        return None

    def _follow_module(self, module: nn.Module) -> None:
        name = type(module).__name__
        if isinstance(module, torch.jit.ScriptModule | nn.parallel.DistributedDataParallel) or (
            name == "OptimizedModule"
        ):
            raise Uncapturable(f"a model is wrapped in {name}")
        for hooks in _MODULE_HOOKS:
            if vars(module)[hooks]:  # a hook would run once, at the trace
                raise Uncapturable(f"{name} has hooks, or lazy layers")
            self.checks.no_hooks(vars(module)[hooks])
        if isinstance(module, parametrize.ParametrizationList):
            if vars(parametrize)["_cache_enabled"]:
                raise Uncapturable("parametrizations are cached from outside it")
            self.checks.entry(vars(parametrize), "_cache_enabled", "parametrize.cached")
        for part in _MODULE_PARTS:
            # A layer that gains its first part uses it only if it loops over them.
            if vars(module)[part] or hasattr(type(module), "__len__"):
                self.follow(vars(module)[part], name)

    def _follow_array(self, array: Any, where: str, named: bool) -> None:
        if named and array.nbytes > _MAX_NAMED_BYTES:
            self.note_effect(f"{where} is too large to watch")
        else:
            self.checks.probe(array, array.tobytes, where)
            self.keep(snapshots.of_array(array), f"it changes {where}")

    def _watch_container(self, container: Any, where: str, named: bool, is_cache: bool) -> Any:
        """Returns the items that are to be followed."""
        if not named and len(container) > _MAX_ITEMS:
            raise Uncapturable(f"{where} has more than {_MAX_ITEMS} items to watch")
        if not isinstance(container, tuple):
            self.keep(snapshots.of_container(container), f"it changes {where}", is_cache)
        if named and len(container) > _MAX_NAMED_ITEMS:
            self.note_effect(f"{where} is too large to watch")
            return ()
        if isinstance(container, dict):
            self.checks.length(container)
            for key in container:
                label = f"{where}[{key!r}]" if type(key) is str else where
                self.checks.entry(container, key, label)
            return list(container.values())
        if type(container) is list:
            self.checks.items(container, where)
        elif not isinstance(container, tuple):
            self.checks.probe(container, partial(tuple, container), where)
        return list(container)

    def _undo_changes(self) -> None:
        for own, before in self._modes.values():
            if own["training"] is not before:
                self.modes_left.append((own, own["training"]))
                own["training"] = before
        changes = [(reason, is_cache) for undo, reason, is_cache in self._snapshots[::-1] if undo()]
        for reason, is_cache in changes:
            if not is_cache:
                raise Uncapturable(reason)
            self.note_effect(reason)

    def _assign(self, obj: Any, name: str, value: Any) -> None:
        if name == "training" and isinstance(obj, nn.Module) and type(value) is bool:
            own = vars(obj)
            self.checks.entry(own, name, f"{type(obj).__name__}.training")
            self._modes.setdefault(id(own), (own, own[name]))
            own[name] = value
            return
        # `self.count += 1` on a tensor assigns the same object, and the graph has the sum.
        is_same = isinstance(value, Tensor) and getattr(obj, name, ABSENT) is value
        if not is_same or any(value is tensor for tensor in self._stand_ins.values()):
            raise Uncapturable(f"it assigns {type(obj).__name__}.{name}")

    def _spy_on(self, cls: Any) -> None:
        """Patch a class for the length of the trace. Other objects and threads pass through."""
        if cls in self._classes:
            return
        self._classes.add(cls)
        get, assign, delete = cls.__getattribute__, cls.__setattr__, cls.__delattr__

        def spy_get(obj: Any, name: str) -> Any:
            if current() is not self or id(obj) not in self._objects:
                return get(obj, name)
            try:
                value = get(obj, name)
            except AttributeError:
                if name.startswith("__"):
                    raise
                if not isinstance(obj, nn.Module):
                    self._read(obj, name, None)
                elif not any(name in vars(obj)[part] for part in _MODULE_PARTS):
                    for place in (vars(obj), *(vars(obj)[part] for part in _MODULE_PARTS)):
                        self.checks.entry(place, name, f"{type(obj).__name__}.{name}")
                raise
            if name == "forward" and isinstance(obj, nn.Module):
                self.checks.attribute(obj, "__class__", f"the class of {type(obj).__name__}")
                self.checks.attribute(type(obj), "__call__", "Module.__call__")
            return self._read(obj, name, value)

        def spy_set(obj: Any, name: str, value: Any) -> None:
            if current() is not self or id(obj) not in self._objects:
                return assign(obj, name, value)
            return self._assign(obj, name, value)

        def spy_delete(obj: Any, name: str) -> None:
            if current() is not self or id(obj) not in self._objects:
                return delete(obj, name)
            raise Uncapturable(f"it deletes {type(obj).__name__}.{name}")

        spies = {"__getattribute__": spy_get, "__setattr__": spy_set, "__delattr__": spy_delete}
        for name, spy in spies.items():
            if name in vars(cls):
                self._restore.callback(setattr, cls, name, vars(cls)[name])
            else:
                self._restore.callback(delattr, cls, name)
            setattr(cls, name, spy)
