"""A process that has imported the large libraries, and forks a child for each Python command.

That spares each command several seconds. Its arguments name further modules; without them, the
child imports the library itself. A child ends as any Python program does. Each line of stdin is a
request, and is answered by a status.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import sys

import numpy as np
import torch

LIBRARIES = """
gymnasium.envs.classic_control torch._dynamo torch.distributed.fsdp matplotlib.figure
matplotlib.backends.backend_agg pydantic.type_adapter typer rich.progress yaml
"""


def serve():
    """Returns in each child, with its request."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def run(arguments, cwd, variables, outputs):
    for number, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    torch.seed()  # or every child would draw the same numbers
    np.random.seed()
    first, *others = arguments
    sys.path[0] = cwd if first in ("-c", "-m") else os.path.dirname(os.path.abspath(first))
    sys.argv = others if first == "-m" else [first, *others[first == "-c" :]]
    if first == "-m":
        runpy.run_module(others[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(others[0], {"__name__": "__main__"})
    else:
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    gc.set_threshold(50_000)
    with contextlib.redirect_stdout(sys.stderr):
        for name in [*LIBRARIES.split(), *sys.argv[1:]]:
            importlib.import_module(name)
    gc.freeze()  # so that no child spends time on these objects, or copies their memory
    if "triton" in sys.modules:  # which would list its objects as leaks
        atexit.register(gc.unfreeze)
    run(**serve())
