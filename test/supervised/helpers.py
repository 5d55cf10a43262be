"""Small data and models for the supervised tests."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from machin import Runner

GENERATOR = torch.Generator().manual_seed(7)
INPUTS = torch.randn(22, 4, generator=GENERATOR)
CLASSES = (INPUTS[:, 0] > 0).long() + (INPUTS[:, 1] > 0).long()


class Points(Dataset):
    """With `noise`, each read draws from the generator of the process that makes it."""

    def __init__(self, noise=0.0):
        self.noise = noise

    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        point = INPUTS[index].clone()
        if self.noise:
            point[1:] += self.noise * torch.randn(3)
        return point, CLASSES[index]


class Stream(IterableDataset):
    """It has no length."""

    def __iter__(self):
        return ((INPUTS[index], CLASSES[index]) for index in torch.randperm(len(INPUTS)))


def loader(**options):
    return DataLoader(Points(), **({"batch_size": 5} | options))


def network(*middle):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def flat(model):
    return torch.cat([value.flatten().double() for value in model.state_dict().values()])


def runner(model=None, train=None, valid=None, **options):
    model = network() if model is None else model
    optimizer = options.pop("optimizer", None) or torch.optim.Adam(model.parameters(), 0.01)
    loaders = {"train": loader() if train is None else train, "valid": valid}
    return Runner(
        model, optimizer, nn.CrossEntropyLoss(), loaders, **({"progress": False} | options)
    )


def plain_loop(model, optimizer, batches, epochs, after_backward=None, after_step=None):
    for _ in range(epochs):
        for inputs, targets in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            if after_backward:
                after_backward()
            optimizer.step()
            if after_step:
                after_step()
    return model
