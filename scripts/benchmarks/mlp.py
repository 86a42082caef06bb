"""A small MLP on minibatches, against a plain DataLoader loop and three trainers."""

import copy
import logging
import warnings

import lightning
import torch
from sklearn.neural_network import MLPRegressor
from skorch import NeuralNetRegressor
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_erm as erm
from scripts.benchmarks.measure import report, timed

EPOCHS, BATCH, RATE = 10, 64, 1e-3


def plain_loop(model, x, y):
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    for _ in range(EPOCHS):
        for rows, targets in DataLoader(TensorDataset(x, y), BATCH, shuffle=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(rows), targets).backward()
            optimizer.step()
    return model(x)


def with_skorch(model, x, y):
    options = {"train_split": None, "verbose": 0, "iterator_train__shuffle": True}
    net = NeuralNetRegressor(
        model, optimizer=torch.optim.Adam, lr=RATE, max_epochs=EPOCHS, batch_size=BATCH, **options
    )
    return net.fit(x, y).module_(x)


class Lit(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return nn.functional.mse_loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), RATE, fused=True)


def with_lightning(model, x, y):
    loader = DataLoader(TensorDataset(x, y), BATCH, shuffle=True)
    lightning.Trainer(max_epochs=EPOCHS, barebones=True).fit(Lit(model), loader)
    return model(x)


def with_scikit_learn(model, x, y):
    activation = type(model[1]).__name__.lower()
    options = {"alpha": 0, "batch_size": BATCH, "learning_rate_init": RATE, "max_iter": EPOCHS}
    net = MLPRegressor(hidden_layer_sizes=(64,), activation=activation, **options)
    return torch.tensor(net.fit(x.numpy(), y.numpy()[:, 0]).predict(x.numpy()))[:, None]


def ours(model, x, y):
    solver = erm.solvers.FirstOrder(torch.optim.Adam, RATE, EPOCHS, BATCH)
    return erm.fit(model, erm.losses.squared, (x, y), solver=solver).model(x)


def compare(activation, peers):
    torch.manual_seed(0)
    x = torch.randn(10_000, 32)
    y = (x @ torch.randn(32, 4) / 4).tanh().sum(1, keepdim=True) + 0.1 * torch.randn(10_000, 1)
    start = nn.Sequential(nn.Linear(32, 64), activation(), nn.Linear(64, 1))

    def run(train):
        predictions, _, seconds = timed(lambda: train(copy.deepcopy(start), x, y), 2)
        return seconds, (predictions - y).square().mean().item()

    seconds, risk = run(ours)
    for name, peer in peers.items():
        peer_seconds, peer_risk = run(peer)
        target, note = 2 if peer is plain_loop else None, f"risk {risk:.3f} and {peer_risk:.3f}"
        report(f"{activation.__name__}, {EPOCHS} epochs", seconds, name, peer_seconds, target, note)


def main():
    logging.disable(logging.INFO)
    peers = {"DataLoader loop": plain_loop, "scikit-learn": with_scikit_learn}
    with warnings.catch_warnings(action="ignore"):
        compare(nn.ReLU, peers | {"skorch": with_skorch, "Lightning": with_lightning})
        compare(nn.Tanh, peers)
