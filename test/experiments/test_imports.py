import subprocess
import sys

# As some of PyTorch's modules do, this one leaves garbage that refers to its importers' frames.
LITTER = "import sys\ncycle = [sys._getframe()]\ncycle.append(cycle)\ndel cycle\n"
COMMAND = """
import gc, weakref
from machin.experiments.imports import import_for_good

def command():
    import_for_good("litter")
    environment = set()
    return weakref.ref(environment)

made = command()
gc.collect()
print(gc.get_freeze_count() > 0, made())
"""


def test_what_a_command_makes_after_its_imports_is_freed(tmp_path):
    (tmp_path / "litter.py").write_text(LITTER)
    output = subprocess.check_output([sys.executable, "-c", COMMAND], cwd=tmp_path, text=True)
    assert output.split() == ["True", "None"]


def test_triton_finds_its_objects_freed_at_exit(tmp_path):
    (tmp_path / "triton.py").write_text(
        "import atexit, gc\natexit.register(lambda: print(gc.get_freeze_count()))"
    )
    command = "from machin.experiments.imports import import_for_good; import_for_good('triton')"
    assert subprocess.check_output([sys.executable, "-c", command], cwd=tmp_path).strip() == b"0"
