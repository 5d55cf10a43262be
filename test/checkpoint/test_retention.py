import math

import pytest

from machin import CheckpointError
from machin.checkpoint import list_versions, prune
from test.helpers import Pair


def versions(directory):
    return [info.version for info in list_versions(directory)]


@pytest.mark.parametrize(("mode", "best"), [("max", [1, 3]), ("min", [0, 4])])
def test_last_and_best_are_kept_across_processes(tmp_path, mode, best):
    for version, score in enumerate([1, 9, math.nan, 8, 2, 5]):
        Pair().save(tmp_path, version=version, metrics={"score": score})  # no shared memory of it
        prune(tmp_path, last=1, best=2, metric="score", mode=mode)
    assert versions(tmp_path) == [*best, 5]
    assert len(list(tmp_path.glob("*.pt"))) == 6


def test_newest_means_last_committed(tmp_path):
    for version in (10, 20, 5):
        Pair().save(tmp_path, version=version)
    assert prune(tmp_path, last=2) == [10]


def test_files_of_others_are_never_touched(tmp_path):
    Pair().save(tmp_path, version=1)
    Pair().save(tmp_path, {"actor": "a", "critic": "c"}, 1)
    Pair().save(tmp_path, version=2)
    names = ["notes.txt", "actor_0.pt", "critic_1.pt", "state/data/mine.bin", "state/staging/x"]
    for name in names:
        (tmp_path / name).write_text("mine")
    assert prune(tmp_path, last=1) == [1]
    assert all((tmp_path / name).read_text() == "mine" for name in names)
    assert (tmp_path / "a_1.pt").exists()
    assert not (tmp_path / "actor_1.pt").exists()


def test_the_only_resumable_version_outlives_later_models(tmp_path):
    Pair().save(tmp_path, version=1)
    Pair().save(tmp_path, version=2, models_only=True)
    assert prune(tmp_path, last=1) == []


def test_misspelt_metric_deletes_nothing(tmp_path):
    for version in (1, 2):
        Pair().save(tmp_path, version=version, metrics={"score": -version})
    with pytest.raises(CheckpointError, match="Did you mean score"):
        prune(tmp_path, last=1, best=1, metric="scor")
    assert versions(tmp_path) == [1, 2]


def test_damaged_newest_version_does_not_evict_the_intact_one(tmp_path):
    for version in (1, 2, 3):
        Pair().save(tmp_path, version=version)
    (tmp_path / "actor_3.pt").write_bytes(b"")
    assert Pair().resume(tmp_path).version == 2
    assert prune(tmp_path, last=1) == [1]


def test_counter_restored_from_a_backup_does_not_age_a_new_save(tmp_path):
    Pair().save(tmp_path, version=1)
    backup = (tmp_path / "state/sequence").read_bytes()
    for version in (2, 3, 4):
        Pair().save(tmp_path, version=version)
    (tmp_path / "state/sequence").write_bytes(backup)
    Pair().save(tmp_path, version=5)
    assert versions(tmp_path) == [1, 2, 3, 4, 5]
