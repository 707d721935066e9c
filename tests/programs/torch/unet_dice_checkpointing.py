"""A tiny U-Net with activation checkpointing, trained on cross-entropy plus Dice loss."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

torch.manual_seed(17)
scans = []
for top, left, size in torch.randint(1, 5, (57, 3)).tolist():
    mask = torch.zeros(1, 8, 8)
    mask[:, top : top + size, left : left + size] = 1
    scans.append({"image": mask + 0.3 * torch.randn(1, 8, 8), "mask": mask})


def conv_block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = conv_block(1, 4)
        self.middle = conv_block(4, 8)
        self.up = nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        x = checkpoint(self.middle, F.max_pool2d(skip, 2), use_reentrant=False)
        return self.head(torch.cat([skip, self.up(x)], dim=1))


def dice_loss(logits, mask, smooth=1.0):
    probs, mask = torch.sigmoid(logits).view(-1), mask.view(-1)
    return 1 - (2 * (probs * mask).sum() + smooth) / (probs.sum() + mask.sum() + smooth)


# %% train
loader = DataLoader(scans, batch_size=8, shuffle=True)
model = UNet()
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
history = {"loss": [], "dice": []}
for _ in range(2):
    total, score = 0.0, 0.0
    for batch in shard(loader):
        logits = model(batch["image"])
        dice = dice_loss(logits, batch["mask"])
        loss = F.binary_cross_entropy_with_logits(logits, batch["mask"]) + dice
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
        score += 1 - dice.item()
    history["loss"].append(total / len(loader))
    history["dice"].append(score / len(loader))
