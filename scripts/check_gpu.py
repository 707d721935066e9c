"""Trains with PyTorch on a real GPU, and compares with one process. It needs one GPU, and Ray.

python -m scripts.check_gpu [--session-without-gpu]
"""

from __future__ import annotations

import argparse
import os

import ray

from glue_ray_magics.train.driver.placement import Shape
from glue_ray_magics.train.driver.runner import Runner

SETUP = """
import torch, torch.nn as nn, torch.nn.functional as F
torch.manual_seed(0)
torch.backends.cudnn.deterministic = True
x, y = torch.randn(97, 3, 8, 8), torch.randint(4, (97,))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 32, shuffle=True)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(),
    nn.Linear(288, 4096), nn.Tanh(), nn.Linear(4096, 512), nn.Tanh(), nn.Linear(512, 4),
)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
"""
EPOCH = """
torch.backends.cudnn.allow_tf32 = False
model.to(device)
for rows, labels in shard(loader):
    optimizer.zero_grad()
    F.cross_entropy(model(rows.to(device)), labels.to(device)).backward()
    optimizer.step()
trained_on = next(model.parameters()).device.type
"""
HALF_PRECISION = """
scaler = torch.amp.GradScaler()
for rows, labels in shard(loader):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = F.cross_entropy(model(rows.to(device)), labels.to(device))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
sums = shard.gather(sum(float(each.detach().sum()) for each in model.parameters()))
"""
NCCL = """
import numpy as np
from glue_ray_magics.train.torch.buckets import start_nccl_sum
total, tally = start_nccl_sum(torch.arange(3.0, device=device), np.ones(1))()
nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(device))(total[None, :2]).sum().backward()
total.tolist(), tally.tolist()
"""


def expect(what: str, found: object, is_right: bool) -> None:
    print(f"{what}: {found}", flush=True)
    if not is_right:
        raise SystemExit(f"That is wrong: {what}.")


def check(shape: Shape, backend: str, session_device: str) -> None:
    print(f"{shape.workers} on one GPU, and a session with {session_device}")
    alone: dict = {"shard": lambda data: data, "device": "cpu"}
    exec(SETUP + EPOCH * 2, alone)
    names: dict = {"__name__": "__main__"}
    exec(SETUP, names)
    runner = Runner(names)
    try:
        runner.run(EPOCH, shape)
        runner.stop()  # So the second epoch starts from what came back.
        runner.run(EPOCH, shape)
        found, wanted = names["model"].state_dict(), alone["model"].state_dict()
        gap = max(float((found[name].cpu() - wanted[name]).abs().max()) for name in wanted)
        expect("largest difference from one process on the CPU", gap, gap < 1e-4)
        expect("trained on", names["trained_on"], names["trained_on"] == "cuda")
        state = [each["momentum_buffer"] for each in names["optimizer"].state.values()]
        places = {each.device.type for each in (*found.values(), *state)}
        expect("came back on", places, places == {session_device})
        chosen = runner.run("torch.distributed.get_backend_config()", shape)
        expect("back end", chosen, f"cuda:{backend}" in chosen)
        runner.run(HALF_PRECISION, shape)
        sums = names["sums"]
        expect("each rank's weights after float16", sums, all(each == sums[0] for each in sums))
        if backend == "nccl":
            summed = runner.run(NCCL, shape)
            expect("a sum through NCCL", summed, summed == ([0, 1, 2], [1]))
    finally:
        runner.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--session-without-gpu", action="store_true")
    is_hidden = parser.parse_args().session_without_gpu
    ray.init(num_cpus=4, num_gpus=1, object_store_memory=2**29, include_dashboard=False)
    if is_hidden:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    session_device = "cpu" if is_hidden else "cuda"
    check(Shape(workers=1, gpus=1), "nccl", session_device)
    check(Shape(workers=2, gpus=0.5), "gloo", session_device)


if __name__ == "__main__":
    main()
