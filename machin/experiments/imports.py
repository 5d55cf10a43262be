"""Importing the large libraries at the start of a process that the library owns."""

import atexit
import gc
import sys
from importlib import import_module

FOR_TRAINING = ("torch", "torch._dynamo")  # PyTorch's optimizers import the second on first use


def import_for_good(*names: str) -> None:
    """Import without the garbage collector, which would scan the new objects many times.

    The objects are then left out of later collections too, and a forked process shares them.
    """
    if not all(name in sys.modules for name in names) and gc.isenabled():
        gc.disable()
        try:
            for name in names:
                import_module(name)
            gc.collect()  # or garbage that refers to the caller's frame would keep its locals
            freeze()
        finally:
            gc.enable()


def freeze() -> None:
    """Leave all present objects out of later collections, and if possible out of the last one."""
    gc.freeze()
    if "triton" in sys.modules:  # of PyTorch's CUDA builds: at exit it lists what was not freed
        atexit.register(gc.unfreeze)
