import pytest
import torch
from torch import nn

from machin import CheckpointError
from machin.utils import prepare
from test.helpers import Pair, python


def test_one_model_of_a_save_loads_by_its_stem(tmp_path):
    old, new, model = Pair(), Pair(), nn.Linear(2, 3)
    old.save(tmp_path, version=1)
    new.save(tmp_path, version=2)
    prepare.prep_load_model(tmp_path, {"critic": model})
    assert torch.equal(model.weight, new.critic.weight)
    prepare.prep_load_model(tmp_path, {"actor": model}, version=1)
    assert torch.equal(model.weight, old.actor.weight)


def test_quiet_forgives_only_an_absent_save(tmp_path):
    models = {"actor": nn.Linear(2, 9)}
    prepare.prep_load_model(tmp_path, models, quiet=True)
    with pytest.raises(CheckpointError):
        prepare.prep_load_model(tmp_path, models)
    Pair().save(tmp_path)
    with pytest.raises(CheckpointError, match="does not fit"):
        prepare.prep_load_model(tmp_path, models, quiet=True)


def test_state_dict_loads_whole_or_not_at_all():
    model = nn.Linear(1, 1)
    before = model.weight.clone()
    with pytest.raises(CheckpointError, match="bias"):
        prepare.prep_load_state_dict(model, {"weight": torch.ones(1, 1)})
    assert torch.equal(model.weight, before)


def test_clearing_does_not_follow_links(tmp_path):
    prepare.prep_create_dirs([tmp_path / "a/b", tmp_path / "kept/inner"])
    (tmp_path / "a/link").symlink_to(tmp_path / "kept")
    prepare.prep_clear_dirs([tmp_path / "a", tmp_path / "absent"])
    assert not list((tmp_path / "a").iterdir())
    assert (tmp_path / "kept/inner").is_dir()


@pytest.mark.parametrize("setup", ["", "import logging; logging.basicConfig();"])
def test_info_lines_show_once_with_or_without_set_up(setup):
    code = "from machin.utils.logging import default_logger as log; log.info('hello')"
    result = python("-c", setup + code)
    assert (result.stdout, result.stderr.count("hello")) == ("", 1)
