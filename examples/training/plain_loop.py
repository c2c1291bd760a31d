"""MFU in a plain training loop, with gradient accumulation and an evaluation step.

python examples/training/plain_loop.py
"""

import torch
from torch import nn

import flopwatch as fw


def main():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.Sequential(nn.Embedding(256, 128), nn.TransformerEncoder(layer, 2), nn.Linear(128, 256))
    optimizer = torch.optim.AdamW(model.parameters())
    monitor = fw.Monitor(model)

    for _ in range(5):
        with monitor.step():
            for ids in torch.randint(256, (2, 4, 32)):
                nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()

    model.eval()
    for _ in range(2):
        with monitor.step(), torch.no_grad():
            model(torch.randint(256, (4, 32)))

    monitor.print()
    return monitor


if __name__ == "__main__":
    main()
