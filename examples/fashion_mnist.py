"""LeNet5 on Fashion-MNIST, from the files that `apt install dataset-fashion-mnist` provides."""

import torch

import machin
from machin.engine import Events, TensorboardCallback, on
from machin.supervised import Datasets, Runner, get_dataloaders_from_torchvision, models

machin.seed(0)
loaders = get_dataloaders_from_torchvision(
    Datasets.FashionMNIST, "/usr/share/datasets/fashion-mnist"
)
model = models.LeNet5()
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, 2 * len(loaders["train"]))
TensorboardCallback()


@on(Events.TRAIN_EPOCH_BEGIN, deps=["TensorboardCallback.on_train_epoch_begin"])
def log_filters(state):
    state.writer.add_histogram("filters", state.model.features[0].weight, state.step + 1)


loss = torch.nn.CrossEntropyLoss()
runner = Runner(model, optimizer, loss, loaders, metrics=["accuracy"], lr_scheduler=scheduler)
print(f"test accuracy {runner.fit(max_epochs=2).metrics['valid_accuracy']:.4f}")
