"""Does this checkout still train to the same bits as a release? `make equivalence` runs this.

The release comes from git. Both run every case of equivalence_cases.py side by side, eagerly and on
one thread, and their weights and metrics are compared. Both then resume each run from the
release's save at half way, and are compared again. The exit status is 1 after a surprise.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "facfe1e"
# The cases whose results were corrected on purpose, by a part of their name. They must differ.
CORRECTED = {"shared layers": "a shared parameter takes one step per minibatch, not two"}


def extract(commit, folder):
    command = ["git", "archive", commit, "machin"]
    archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    Path(folder).mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    return folder


def side_by_side(sources, folder, phase, pattern):
    """The results of the cases with each of these packages, by the name of its side."""
    script, running = Path(__file__).with_name("equivalence_cases.py"), {}
    for side, source in sources.items():
        path = os.pathsep.join(map(str, (source, ROOT)))
        env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        command = [sys.executable, script, source, side, phase, pattern]
        running[side] = subprocess.Popen(command, cwd=folder, env=env)
    if failed := [side for side, process in running.items() if process.wait()]:
        raise SystemExit(f"the cases failed to run in the {' and the '.join(failed)}.")
    return [json.loads((folder / f"{side}-{phase}.json").read_text()) for side in sources]


def verdict(name, released, own):
    """A word for the table, and whether it is what was expected."""
    for side, result in (("release", released), ("checkout", own)):
        if "error" in result:
            return f"FAILS in the {side}: {result['error']}", False
    reason = next((reason for part, reason in CORRECTED.items() if part in name), None)
    if reason is not None:
        differs = released["weights"] != own["weights"]
        return (f"differs: {reason}" if differs else "EQUAL, but was corrected"), differs
    # A later version may log more, but what the release logged must stay.
    rows = zip(released["metrics"], own["metrics"], strict=False)
    own["metrics"][: len(released["metrics"])] = [{k: new.get(k) for k in old} for old, new in rows]
    if differing := [part for part in released if released[part] != own[part]]:
        return f"DIFFERS in its {' and '.join(differing)}", False
    return "equal", True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default=RELEASE, help="the commit to compare with")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sources = {"release": extract(args.release, folder / "source"), "checkout": ROOT}
        phases = [side_by_side(sources, folder, phase, args.only) for phase in ("new", "resumed")]
    if not (names := list(phases[0][0])):
        raise SystemExit(f"no case matches {args.only}.")
    print("| Case | From the start | Resumed from the release's save |\n|---|---|---|")
    unexpected = 0
    for name in names:
        verdicts = [verdict(name, released[name], own[name]) for released, own in phases]
        unexpected += not all(expected for _, expected in verdicts)
        print(f"| {name} | {' | '.join(text for text, _ in verdicts)} |")
    print(f"\n{len(names) - unexpected} of {len(names)} cases are as expected.")
    sys.exit(bool(unexpected))


if __name__ == "__main__":
    main()
