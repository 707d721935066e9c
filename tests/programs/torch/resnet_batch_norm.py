"""A residual network with batch norm, StepLR and running-average meters."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(2)
labels = torch.randint(4, (98,))
images = torch.randn(98, 3, 8, 8) + torch.randn(4, 3, 1, 1)[labels]
dataset = TensorDataset(images, labels)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += x
        return self.relu(out)


class Meter:
    def __init__(self):
        self.sum, self.count, self.avg = 0.0, 0, 0.0

    def update(self, value, n):
        self.sum += value * n
        self.count += n
        self.avg = self.sum / self.count


# %% train
loader = DataLoader(dataset, batch_size=24, shuffle=True)
model = nn.Sequential(
    nn.Conv2d(3, 6, 3, bias=False),
    nn.BatchNorm2d(6),
    nn.ReLU(),
    Block(6),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(6, 4),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
history = {"loss": [], "top1": [], "lr": []}
for _ in range(3):
    model.train()
    losses, top1 = Meter(), Meter()
    for x, y in shard(loader):
        output = model(x)
        loss = F.cross_entropy(output, y)
        losses.update(loss.item(), x.size(0))
        top1.update(output.argmax(1).eq(y).float().mean().item(), x.size(0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    history["loss"].append(losses.avg)
    history["top1"].append(top1.avg)
    history["lr"].append(scheduler.get_last_lr()[0])
    scheduler.step()
