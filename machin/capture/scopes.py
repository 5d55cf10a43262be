"""The globals, closures, default arguments and class attributes that the user's code names.

Python has no hook for reading these. So each function that runs is taken to read all the names in
its code, and each attribute that it names is watched in every module and class that is in reach.
"""

import dis
import gc
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from machin.capture import snapshots
from machin.capture.guard import ABSENT
from machin.capture.purity import is_installed, is_library, is_library_class

if TYPE_CHECKING:
    from machin.capture.watch import Watch

_READS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_WRITES = {"STORE_ATTR", "DELETE_ATTR"}
_BY_STRING = {"getattr", "hasattr", "setattr", "delattr", "attrgetter", "globals", "vars"}
_SPIED = ("__getattribute__", "__setattr__", "__delattr__")  # the watch patches these
_SETTINGS = (bool, int, float, str, tuple, type(None))
IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def namespace_of(owner: Any) -> dict[str, Any]:
    """`vars(owner)`, and for a class the dict behind its read-only view."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)


class Scopes:
    """The part of a watch that knows the user's functions, modules and classes."""

    def __init__(self, watch: "Watch") -> None:
        self._watch, self._checks = watch, watch.checks
        self._owners: list[Any] = []  # the modules, classes and functions in reach
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._spelled: set[str] = (
            set()
        )  # strings that may be names, as in `getattr(config, "x", 1)`
        self._any_name = False
        self._imports: list[str] = []
        self._ran: set[int] = set()  # ids of code
        self._inner: set[int] = set()  # code whose closure is made during the step
        self._waiting: defaultdict[int, list[Callable[[], None]]] = defaultdict(list)

    def enter(self, frame: FrameType) -> None:
        """A function of the user's is about to run for the first time."""
        code = frame.f_code
        self._ran.add(id(code))
        self._inner.update(id(item) for item in code.co_consts if isinstance(item, CodeType))
        waiting = self._waiting.pop(id(code), [])
        if not waiting and id(code) not in self._inner and set(code.co_freevars) - {"__class__"}:
            # Something that cannot be followed holds it, and a frame does not tell its function.
            found = [item for item in gc.get_referrers(code) if type(item) is FunctionType]
            waiting = [partial(self._watch_function, function) for function in found]
        self._scan(code, frame.f_globals)
        for watch_it in waiting:
            watch_it()
        self.add_imports()

    def enter_method(self, frame: FrameType) -> None:
        """A library's method is about to run, maybe on an object that the step has made."""
        class_name, _, name = frame.f_code.co_qualname.partition(".")
        if isinstance(cls := frame.f_globals.get(class_name), type) and name[:1] != "_":
            self.watch_class_attribute(cls, name)

    def _scan(self, code: CodeType, namespace: dict[str, Any]) -> None:
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            if operation in _READS:
                self._read.add(name)
            elif operation in _WRITES:
                self._written.add(name)
            elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                self._watch_name(None, namespace, name, f"the global {name}", True)
            elif operation in ("LOAD_GLOBAL", "LOAD_NAME") and name in namespace:
                self._watch_name(None, namespace, name, f"the global {name}", False)
            elif operation == "IMPORT_NAME":
                package = (namespace.get("__package__") or "").split(".")
                parents = [".".join(package[:end]) for end in range(len(package) + 1)]
                self._imports += [f"{parent}.{name}".strip(".") for parent in parents]
                self._imports.append(name.partition(".")[0])
        if "__dict__" in code.co_names:
            self._watch.note_effect("it uses an object's __dict__")
        if not _BY_STRING.isdisjoint(code.co_names):
            strings = {item for item in code.co_consts if type(item) is str and item.isidentifier()}
            self._spelled |= strings
            self._any_name = True
            for name in sorted(strings) if "globals" in code.co_names else ():
                self._watch_name(None, namespace, name, f"the global {name}", True)
        for owner in list(self._owners):
            self._match(owner)

    def add_imports(self) -> None:
        """Bring in the modules that a function imports itself, once they exist."""
        for name in self._imports:
            if isinstance(module := sys.modules.get(name), ModuleType):
                self.add(module)

    def add(self, owner: Any) -> None:
        """A module, class or function has come into reach, or another object with a namespace."""
        if not self._checks.is_new("owner", owner):
            return
        if isinstance(owner, FunctionType):
            self._add_function(owner)
            if is_library(owner.__globals__):
                return
        elif isinstance(owner, ModuleType) and is_library(vars(owner)):
            return
        elif isinstance(owner, type):
            if not (classes := _users_classes(owner)):
                return
            for name, value in [item for cls in classes for item in vars(cls).items()]:
                # Python calls `__call__` and the like without reading an attribute.
                function = (
                    value.__func__ if isinstance(value, staticmethod | classmethod) else value
                )
                if isinstance(function, FunctionType) and name not in _SPIED:
                    watch_it = partial(self.watch_class_attribute, owner, name)
                    self._when_run(function.__code__, watch_it)
        self._owners.append(owner)
        self._match(owner)

    def _add_function(self, function: FunctionType) -> None:
        if not is_library(function.__globals__):
            self._when_run(function.__code__, partial(self._watch_function, function))
            return
        for cell in function.__closure__ or ():  # a decorator's wrapper may hold the user's code
            if callable(held := snapshots.contents(cell)):
                self._watch.follow(held, function.__name__, named=True)

    def _when_run(self, code: CodeType, action: Callable[[], None]) -> None:
        if id(code) in self._ran:
            action()
        else:
            self._waiting[id(code)].append(action)

    def _watch_function(self, function: FunctionType) -> None:
        if not self._checks.is_new("function", function):
            return
        self._checks.attribute(function, "__code__", f"the code of {function.__name__}")
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                where = f"a default argument of {function.__name__}"
                self._checks.attribute(function, name, where)
                self._watch.follow(defaults, where, named=True)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if self._checks.is_new("cell", cell):
                where = f"the variable {name} of a closure"
                self._watch.keep(snapshots.of_cell(cell), f"it assigns {where}")
                if (value := snapshots.contents(cell)) is not ABSENT:
                    if name != "__class__":
                        self._checks.attribute(cell, "cell_contents", where)
                    self._watch.follow(value, where, named=True)

    def _match(self, owner: Any) -> None:
        """Watch the attributes of `owner` that any code has named so far."""
        is_class, label = isinstance(owner, type), getattr(owner, "__name__", type(owner).__name__)
        spaces = list(map(vars, _users_classes(owner))) if is_class else [vars(owner)]
        present = {name for space in spaces for name in space}
        names = present & (self._read | self._spelled)
        if self._any_name:
            names |= {k for space in spaces for k, v in space.items() if isinstance(v, _SETTINGS)}
        for name in sorted(name for name in names if not name.startswith("__")):
            if is_class:
                self.watch_class_attribute(owner, name)
            else:
                self._watch_name(owner, vars(owner), name, f"{label}.{name}", False)
        for name in sorted(self._written | self._spelled):
            if name in present or (name in self._spelled and not isinstance(owner, FunctionType)):
                self._checks.entry(namespace_of(owner), name, f"{label}.{name}")
            self._keep_name(owner, namespace_of(owner), name, f"{label}.{name}")

    def _watch_name(
        self, owner: Any, namespace: dict[str, Any], name: str, where: str, is_written: bool
    ) -> None:
        value = namespace.get(name, ABSENT)
        if is_written:
            self._keep_name(owner, namespace, name, where)
        if isinstance(value, ModuleType) and is_library(vars(value)):
            return
        self._checks.entry(namespace, name, where)
        self._watch.follow(value, where, named=True, is_cache=is_installed(namespace))

    def _keep_name(self, owner: Any, namespace: dict[str, Any], name: str, where: str) -> None:
        if self._checks.is_new("name", namespace, name):
            undo = snapshots.of_name(owner, namespace, name)
            self._watch.keep(undo, f"it assigns {where}", is_installed(namespace))

    def watch_class_attribute(self, cls: type, name: str) -> None:
        """Watch what a class, or one that it inherits from, has under a name."""
        definers = [base for base in cls.__mro__ if name in vars(base)]
        if not definers or not self._checks.is_new("class attribute", cls, name):
            return
        for base in definers:
            value, where = vars(base)[name], f"{cls.__name__}.{name}"
            if base.__flags__ & IMMUTABLE_TYPE:
                return
            is_plain = isinstance(value, FunctionType | property) or not hasattr(value, "__get__")
            if base is definers[0] and is_plain:
                self._checks.attribute(cls, name, where)
            else:
                self._checks.entry(namespace_of(base), name, where)
            self._watch.follow(value, where, named=True)
            if is_library_class(base):  # only the user's code is taken to go on with `super`
                return


def _users_classes(cls: type) -> list[type]:
    return [b for b in cls.__mro__ if not (b.__flags__ & IMMUTABLE_TYPE or is_library_class(b))]
