"""An L1-regularised autoencoder with ReduceLROnPlateau and early stopping."""

# %% setup
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(11)
rng = np.random.default_rng(11)
readings = torch.tensor(rng.normal(size=(172, 3)) @ rng.normal(size=(3, 10)), dtype=torch.float32)
train_set, val_set = TensorDataset(readings[:121]), TensorDataset(readings[121:])


class EarlyStopping:
    def __init__(self, patience, min_delta):
        self.patience, self.min_delta = patience, min_delta
        self.best, self.bad_epochs = float("inf"), 0

    def __call__(self, loss):
        if loss < self.best - self.min_delta:
            self.best, self.bad_epochs = loss, 0
        else:
            self.bad_epochs += 1
        return self.bad_epochs >= self.patience


# %% train
train_loader = DataLoader(train_set, batch_size=20, shuffle=True)
val_loader = DataLoader(val_set, batch_size=25)
model = nn.Sequential(nn.Linear(10, 4), nn.Tanh(), nn.Linear(4, 10))
criterion = nn.MSELoss()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
    optimizer, factor=0.5, patience=0, threshold=0.2
)
should_stop = EarlyStopping(patience=2, min_delta=0.5)
history = {"train_loss": [], "val_loss": [], "lr": []}
for _ in range(3):
    model.train()
    losses = []
    for (x,) in shard(train_loader):
        loss = criterion(model(x), x) + 1e-3 * sum(p.abs().sum() for p in model.parameters())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    model.eval()
    with torch.no_grad():
        val_loss = sum(criterion(model(x), x) for (x,) in shard(val_loader)) / len(val_loader)
    scheduler.step(val_loss)
    history["train_loss"].append(float(np.mean(losses)))
    history["val_loss"].append(val_loss.item())
    history["lr"].append(optimizer.param_groups[0]["lr"])
    if should_stop(val_loss.item()):
        break
