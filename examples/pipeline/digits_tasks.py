"""What digits.toml names: a data set, a model, and a task of your own. It needs scikit-learn."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from machin.pipeline import Return, Task, value
from machin.supervised import Accuracy, eval_model


def digits(part: str):
    """Of every five images, three are for training, one for validation and one for the test."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    remainders = torch.tensor({"train": [0, 1, 2], "validate": [3], "test": [4]}[part])
    rows = torch.isin(torch.arange(len(labels)) % 5, remainders)
    return TensorDataset(images[rows].float() / 16, labels[rows])


def network(width: int):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 10))


class Examine(Task):
    """Measures the best model on images that neither trained nor chose it."""

    def require(self):
        return ["model"]

    def provide(self):
        return ["accuracy"]

    @classmethod
    def define(cls):
        return [value("at_least", float, default=0.0)]

    def invoke(self, profile, shared, logger):
        shared["accuracy"] = eval_model(
            shared["model"], [digits("test").tensors], "cpu", Accuracy()
        )
        logger.info("test accuracy %.4f", shared["accuracy"])
        return Return.SUCCESS if shared["accuracy"] >= profile.at_least else Return.ERROR
