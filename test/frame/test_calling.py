import pytest
import torch
from torch import nn

from machin import ConfigError
from machin.frame import call
from test.helpers import scripted

ONE, TWO = torch.ones(1, 1), torch.full((1, 1), 2.0)


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


@pytest.mark.parametrize("wrap", [lambda m: m, scripted, nn.DataParallel])
def test_inputs_go_by_name_and_the_rest_is_dropped(wrap):
    assert call(wrap(Difference()), {"b": ONE, "unused": ONE}, {"a": TWO}) == 1


def test_model_with_one_input_takes_any_name():
    assert call(nn.Sequential(nn.ReLU()), {"anything": TWO}) == 2


def test_inputs_move_to_the_models_device():
    assert call(nn.Linear(1, 1, device="meta"), {"state": ONE}).is_meta


def test_missing_input_is_named():
    with pytest.raises(ConfigError, match="Difference.forward needs b, but it is given a, c"):
        call(Difference(), {"a": ONE, "c": ONE})
    with pytest.raises(ConfigError, match="a state is a dict"):
        call(Difference(), ONE)
