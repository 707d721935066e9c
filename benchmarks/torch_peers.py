"""The work that `benchmarks.pytorch` times. It runs as a cell, and as a script under `torchrun`."""

import os
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH = 128


def keep_to_core(rank):
    if hasattr(os, "sched_setaffinity"):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {rank % os.cpu_count()})


def small_work():
    torch.manual_seed(0)
    rows = torch.randn(2048, 8)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    return model, TensorDataset(rows, (rows.sum(1) > 0).long())


def image_work():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()]
    layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10)]
    data = TensorDataset(torch.randn(8192, 1, 28, 28), torch.randint(10, (8192,)))
    return nn.Sequential(*layers), data


def train(model, batches, epochs):
    optimizer = torch.optim.Adam(model.parameters())
    ends = []
    for _ in range(epochs):
        for rows, labels in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(rows), labels).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    return (epochs - 1) * len(batches.dataset) / (ends[-1] - ends[0])


def with_ddp(work, epochs):
    """Samples per second after the first epoch."""
    model, data = work()
    size = BATCH // torch.distributed.get_world_size()
    loader = DataLoader(data, size, sampler=DistributedSampler(data))
    return train(nn.parallel.DistributedDataParallel(model), loader, epochs)


def through_ray_train():
    from ray.train import ScalingConfig
    from ray.train.torch import TorchTrainer

    scaling = ScalingConfig(num_workers=2)
    TorchTrainer(lambda: with_ddp(small_work, 5) and None, scaling_config=scaling).fit()


if "TORCHELASTIC_RUN_ID" in os.environ:
    torch.distributed.init_process_group("gloo")
    if sys.argv[1] == "images":
        keep_to_core(torch.distributed.get_rank())
    speed = with_ddp(image_work, 4) if sys.argv[1] == "images" else with_ddp(small_work, 5)
    if torch.distributed.get_rank() == 0:
        print(speed)
    torch.distributed.destroy_process_group()
