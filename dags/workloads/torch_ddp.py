"""A PyTorch DistributedDataParallel script that resumes amid an epoch, on any number of workers."""

import math
import sys

import torch
from torch import distributed, nn

from starloom import job
from workloads.idx import read_fashion

BATCH = 240

epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 2
distributed.init_process_group("gloo")
torch.manual_seed(0)


def read(prefix: str) -> tuple[torch.Tensor, torch.Tensor]:
    with job.timing("input"):
        images, labels = read_fashion(*sorted(job.mounted("fashion").glob(f"{prefix}-*")))
        return torch.tensor(images).flatten(1) / 255, torch.tensor(labels).long()


(images, labels), (test_images, test_labels) = read("train"), read("t10k")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)))
optimizer, first = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), 0
if restored := job.restored():
    state = torch.load(restored / "state.pt")
    model.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first = state["steps"]


def save(steps: int) -> None:
    with job.saving() as folder:
        state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "steps": steps}
        torch.save(state, folder / "state.pt")


per_epoch = math.ceil(len(images) / BATCH)
for step in range(first, epochs * per_epoch):
    if step == first or step % per_epoch == 0:
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(step // per_epoch))
    batch = order.split(BATCH)[step % per_epoch]
    own = batch[job.rank :: job.size]
    # DDP takes the mean over workers, whose numbers of rows may differ.
    loss = (
        nn.functional.cross_entropy(model(images[own]), labels[own], reduction="sum") * job.size / len(batch)
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    job.report(loss=loss.item())
    if job.wants_checkpoint():
        save(step + 1)

if job.rank == 0:
    job.report(accuracy=(model.module(test_images).argmax(1) == test_labels).float().mean().item())
    save(epochs * per_epoch)
distributed.destroy_process_group()
