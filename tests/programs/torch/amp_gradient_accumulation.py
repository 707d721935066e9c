"""Regression with autocast, a GradScaler and gradients accumulated over three batches."""

# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(13)
inputs = torch.randn(122, 8)
targets = inputs @ torch.randn(8, 2) / 3
loader = DataLoader(TensorDataset(inputs, targets), batch_size=12, shuffle=True)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

# %% train
ACCUMULATE = 3
criterion = nn.MSELoss()
scaler = torch.amp.GradScaler(device, init_scale=1024.0)
history = {"loss": [], "scale": []}
for _ in range(3):
    total = 0.0
    for step, (x, y) in enumerate(shard(loader), start=1):
        with torch.autocast(device_type=device, dtype=torch.float16):
            loss = criterion(model(x.to(device)), y.to(device)) / ACCUMULATE
        scaler.scale(loss).backward()
        if step % ACCUMULATE == 0 or step == len(loader):
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)
        total += loss.item() * ACCUMULATE
    history["loss"].append(total / len(loader))
    history["scale"].append(scaler.get_scale())
