"""Forecast a streamed time series with weight norm, keeping EMA and SWA copies of the model."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, IterableDataset

torch.manual_seed(15)
series = torch.sin(torch.arange(137) / 4) + 0.1 * torch.randn(137)


class Windows(IterableDataset):
    def __init__(self, values, width):
        self.values, self.width = values, width

    def __iter__(self):
        for end in range(self.width, len(self.values)):
            yield {"past": self.values[end - self.width : end], "next": self.values[end]}


# %% train
loader = DataLoader(Windows(series, 8), batch_size=16)
net = nn.Sequential(weight_norm(nn.Linear(8, 12)), nn.Tanh(), nn.Linear(12, 1))
ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
swa = AveragedModel(net)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=3)
history = {"loss": [], "ema_error": []}
for epoch in range(3):
    total, steps = 0.0, 0
    for batch in shard(loader):
        optimizer.zero_grad()
        loss = F.smooth_l1_loss(net(batch["past"]).squeeze(-1), batch["next"])
        loss.backward()
        optimizer.step()
        ema.update_parameters(net)
        total += loss.item()
        steps += 1
    scheduler.step()
    if epoch >= 1:
        swa.update_parameters(net)
    history["loss"].append(total / steps)
    with torch.no_grad():
        errors = [ema(b["past"]).squeeze(-1) - b["next"] for b in shard(loader)]
    history["ema_error"].append(torch.cat(errors).abs().mean().item())
model = nn.ModuleDict({"net": net, "ema": ema, "swa": swa})
