"""Top-1 routing that skips idle experts, with a load-balancing loss."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(18)
inputs = torch.randn(101, 6)
targets = torch.where(inputs[:, :1] > 0, inputs[:, 1:3], -inputs[:, 3:5])
loader = DataLoader(TensorDataset(inputs, targets), batch_size=11, shuffle=True)


class Mixture(nn.Module):
    def __init__(self, n_experts=4):
        super().__init__()
        self.gate = nn.Linear(6, n_experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)) for _ in range(n_experts)
        )

    def forward(self, x):
        probs = self.gate(x).softmax(dim=1)
        weight, choice = probs.max(dim=1)
        out = x.new_zeros(len(x), 2)
        for index, expert in enumerate(self.experts):
            chosen = choice == index
            if chosen.any():
                out[chosen] = weight[chosen].unsqueeze(1) * expert(x[chosen])
        load = F.one_hot(choice, len(self.experts)).float().mean(0)
        return out, len(self.experts) * (load * probs.mean(0)).sum()


# %% train
model = Mixture()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
history = {"loss": []}
for _ in range(3):
    losses = []
    for x, y in shard(loader):
        prediction, balance = model(x)
        loss = F.mse_loss(prediction, y) + 0.01 * balance
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    history["loss"].append(torch.stack(losses).mean().item())
