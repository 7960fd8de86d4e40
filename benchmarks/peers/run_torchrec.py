"""DeepFM on TorchRec with static tables and FBGEMM's fused Adagrad, fed from memory."""

from itertools import pairwise

import numpy as np
import torch
import workload as w
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

torch.manual_seed(0)
torch.set_flush_denormal(True)

# Ids are numbered before the clock starts, and each table has just the rows that it needs.
train, validation = (
    [np.concatenate(a) for a in zip(*w.read(s), strict=True)] for s in ("train", "validation")
)
sizes = []
for column in range(len(w.IDS)):
    known, numbered = np.unique(np.append(train[0][:, column], validation[0][:, column]), return_inverse=True)
    train[0][:, column], validation[0][:, column] = np.split(numbered, [len(train[0])])
    sizes.append(len(known))

tables = FusedEmbeddingBagCollection(
    [
        EmbeddingBagConfig(name=name, num_embeddings=size, embedding_dim=w.DIM, feature_names=[name])
        for name, size in zip(w.IDS, sizes, strict=True)
    ],
    optimizer_type=torch.optim.Adagrad,
    optimizer_kwargs={"lr": w.RATE, "eps": 1e-10},
    device=torch.device("cpu"),
)
for module in tables._emb_modules:
    for weights, (squares,) in zip(
        module._emb_module.split_embedding_weights(), module._emb_module.split_optimizer_states(), strict=True
    ):
        weights.uniform_(-0.01, 0.01)
        squares.fill_(w.ROW_SQUARES)


class Dense(torch.nn.Module):
    def __init__(self):
        super().__init__()
        widths = pairwise([len(w.IDS) * w.DIM + len(w.NUMBERS), *w.HIDDEN])
        layers = [layer for pair in widths for layer in (torch.nn.Linear(*pair), torch.nn.ReLU(inplace=True))]
        self.deep = torch.nn.Sequential(*layers)
        self.head = torch.nn.Linear(w.HIDDEN[-1] + w.DIM, 1)

    def forward(self, flat, numbers):
        total = flat.view(-1, len(w.IDS), w.DIM).sum(1)
        pairs = 0.5 * (total.square().sum(1) - flat.square().sum(1))
        return self.head(torch.cat([self.deep(torch.cat([flat, numbers], 1)), total], 1))[:, 0] + pairs


dense = Dense()  # torch.compile makes it no faster on a CPU
optimizer = torch.optim.Adagrad(
    dense.parameters(), w.RATE, initial_accumulator_value=w.DENSE_SQUARES, fused=True
)


def prepared(arrays):
    offsets = torch.arange(w.BATCH * len(w.IDS) + 1)
    return [
        (
            KeyedJaggedTensor(w.IDS, torch.from_numpy(ids.T.flatten()), offsets=offsets, stride=w.BATCH),
            torch.from_numpy(numbers),
            torch.from_numpy(labels),
        )
        for ids, numbers, labels in w.in_batches([arrays])
    ]


def step(ids, numbers, labels):
    optimizer.zero_grad()
    torch.nn.functional.binary_cross_entropy_with_logits(
        dense(tables(ids).values(), numbers), labels
    ).backward()
    optimizer.step()


speed = w.time_training(step, prepared(train))
with torch.no_grad():
    scores = [dense(tables(ids).values(), numbers).numpy() for ids, numbers, _ in prepared(validation)]
w.report(speed, np.concatenate(scores), validation[2])
