"""Softmax regression from raw tensors with manual updates, copied into a module at the end."""

# %% setup
import math

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(4)
x_train = torch.randn(142, 12)
y_train = (x_train @ torch.randn(12, 3)).argmax(1)
train_dl = DataLoader(TensorDataset(x_train, y_train), batch_size=20, shuffle=True)


def nll(log_probs, target):
    return -log_probs[range(target.shape[0]), target].mean()


# %% train
weights = torch.randn(12, 3) / math.sqrt(12)
weights.requires_grad_()
bias = torch.zeros(3, requires_grad=True)


def predict(xb):
    scores = xb @ weights + bias
    return scores - scores.logsumexp(-1, keepdim=True)


lr = 0.2
history = {"batch_loss": [], "full_loss": []}
for _ in range(3):
    for xb, yb in shard(train_dl):
        loss = nll(predict(xb), yb)
        loss.backward()
        with torch.no_grad():
            weights -= lr * weights.grad
            bias -= lr * bias.grad
            weights.grad.zero_()
            bias.grad.zero_()
        history["batch_loss"].append(loss.item())
    history["full_loss"].append(nll(predict(x_train), y_train).item())

model = nn.Linear(12, 3)
model.load_state_dict({"weight": weights.detach().T, "bias": bias.detach()})
