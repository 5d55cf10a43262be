"""api.txt holds what users may rely on. `python -m test.test_api` writes it again."""

import enum
import importlib
import inspect
import pkgutil
import re

import typer

import machin
from machin.arguments import signature_of
from machin.cli import app
from test.helpers import ROOT, python

LIST = ROOT / "test/api.txt"
DECLARATIONS = ("_is_top", "_is_restorable", "_is_stateful")


def exported():
    """Each name in any `__all__`, by its path."""
    names = [info.name for info in pkgutil.walk_packages(machin.__path__, "machin.")]
    modules = [machin, *(importlib.import_module(n) for n in names if n != "machin.__main__")]
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in getattr(module, "__all__", ())
    }


class Default:
    """Shows a class or a function by its name."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return self.value.__name__ if callable(self.value) else repr(self.value)


def signature(function):
    """Without annotations, which may be refined."""
    parameters = [
        p.replace(
            annotation=p.empty, default=p.default if p.default is p.empty else Default(p.default)
        )
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def constructor(cls):
    """With what it passes on to its parents, where it has `*args` or `**options`."""
    if not inspect.isfunction(cls.__init__) or not cls.__init__.__module__.startswith("machin"):
        return ""
    last = [c for c in cls.__mro__[:-1] if "__init__" in vars(c)]
    if len(last) == 1 or "*" not in signature(cls.__init__).replace("*,", ""):
        return signature(cls.__init__).replace("self, ", "").replace("self", "")
    texts = {True: [], False: []}
    for name, argument in signature_of(cls).items():
        required = argument.default is inspect.Parameter.empty
        texts[argument.positional].append(
            name if required else f"{name}={Default(argument.default)}"
        )
    return f"({', '.join(texts[True] + ['*'] * bool(texts[False]) + texts[False])})"


def members(cls, public):
    """Its own, and those of its parents that are not public themselves."""
    if issubclass(cls, enum.Enum):
        numbered = issubclass(cls, enum.Flag)
        return [f"{n} = {m.value}" if numbered else n for n, m in cls.__members__.items()]
    covered = {base for parent in cls.__mro__[1:] if parent in public for base in parent.__mro__}
    found = {}
    for owner in cls.__mro__:
        if owner in covered or not owner.__module__.startswith("machin"):
            continue
        for name in [*vars(owner), *getattr(owner, "__dataclass_fields__", ())]:
            is_hook = name.startswith("__") and "_func" in name and name != "__annotate_func__"
            if name.startswith("_") and not is_hook and (name not in DECLARATIONS or covered):
                continue
            value = getattr(cls, name, None)
            is_method = inspect.isroutine(value) and callable(value)
            found.setdefault(name, signature(value) if is_method else "")
    return [name + text for name, text in sorted(found.items())]


def describe():
    names = exported()
    public = {value for value in names.values() if isinstance(value, type)}
    homes, lines = {}, []
    for path, value in sorted(names.items(), key=lambda item: (item[0].count("."), item[0])):
        if (home := homes.setdefault(id(value), path)) != path:
            lines.append(f"{path} = {home}")
        elif isinstance(value, type):
            parents = [c.__name__ for c in value.__mro__[1:-1] if c in public or is_foreign(c)]
            lines.append(f"{path}{constructor(value)}" + "".join(f" < {p}" for p in parents[:1]))
            lines += [f"{path}.{member}" for member in members(value, public)]
        else:
            lines.append(path + (signature(value) if callable(value) else ""))
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            flags = " ".join([*parameter.opts, *parameter.secondary_opts])
            default = "" if parameter.default is None else f" = {parameter.default}"
            lines.append(f"machin {name} {flags}{default}")
    return sorted(lines, key=lambda line: re.split(r"[(=<]", line)[0].strip())


def is_foreign(cls):
    return not cls.__module__.startswith(("machin", "abc", "typing"))


def test_public_names_and_signatures_are_the_listed_ones():
    assert describe() == LIST.read_text().splitlines()


def test_every_public_name_is_in_the_docs():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in pages)))
    paths = [re.split(r"[( ]", line)[0] for line in describe() if not line.startswith("machin ")]
    # The stock callbacks' methods are the events' own names.
    assert [p for p in paths if p.rpartition(".")[2] not in words and ".on_" not in p] == []


def test_package_needs_no_import_of_its_own():
    assert python("-c", "import machin; print(machin.rl.recipe.__name__)").stdout == "recipe\n"


if __name__ == "__main__":
    LIST.write_text("\n".join(describe()) + "\n")
