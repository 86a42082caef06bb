"""The Fashion-MNIST script's steps, against a hand-written loop that measures only at the end."""

import torch
from torch import nn

from scripts.benchmarks.measure import report, timed
from scripts.long import fashion_mnist as fashion

EPOCHS = 2


def by_hand(model, data, test):
    (x, y), optimizer = data, torch.optim.Adam(model.parameters(), fashion.RATE, fused=True)
    scheduler = fashion.schedule(EPOCHS, len(y))(optimizer)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(y)).split(fashion.BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            scheduler.step()
    model.eval()
    with torch.no_grad():
        scores = [torch.cat([model(block) for block in x.split(256)]) for x, _ in (data, test)]
    return nn.functional.cross_entropy(scores[0], y), (
        scores[1].argmax(1) != test[1]
    ).double().mean()


def main():
    if not fashion.FOLDER.exists():
        print("  skipped: install Debian's dataset-fashion-mnist")
        return
    data, test = fashion.read(fashion.FOLDER, "train"), fashion.read(fashion.FOLDER, "t10k")
    result, _, ours = timed(lambda: fashion.train(fashion.network(), data, test, EPOCHS), 1)
    (_, errors), _, peer = timed(lambda: by_hand(fashion.network(), data, test), 1)
    note = f"test errors {result.test_metrics['zero_one']:.3f} and {errors:.3f}"
    report(f"{EPOCHS} epochs", ours, "hand-written loop", peer, 0.95, note)
