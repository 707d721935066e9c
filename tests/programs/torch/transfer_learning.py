"""Fit a new head on a frozen backbone and keep the best validation weights."""

# %% setup
import copy

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(3)
targets = torch.randint(2, (131,))
pictures = torch.randn(131, 3, 8, 8) + targets.view(-1, 1, 1, 1) - 0.5
train_set, val_set = random_split(TensorDataset(pictures, targets), [90, 41])
loaders = {
    "train": DataLoader(train_set, batch_size=8, shuffle=True),
    "val": DataLoader(val_set, batch_size=8),
}


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        )
        self.fc = nn.Linear(8, 10)

    def forward(self, x):
        return self.fc(torch.flatten(self.features(x), 1))


pretrained = Backbone()


# %% train
def fit(model, criterion, optimizer, epochs):
    history = {"train_loss": [], "train_acc": [], "val_loss": [], "val_acc": []}
    best_acc, best_weights = 0.0, copy.deepcopy(model.state_dict())
    for _ in range(epochs):
        for phase in ("train", "val"):
            model.train(phase == "train")
            loss_sum, corrects = 0.0, 0
            for x, y in shard(loaders[phase]):
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    outputs = model(x)
                    loss = criterion(outputs, y)
                    if phase == "train":
                        loss.backward()
                        optimizer.step()
                loss_sum += loss.item() * x.size(0)
                corrects += torch.sum(outputs.argmax(1) == y.data)
            size = len(loaders[phase].dataset)
            acc = corrects.double() / size
            history[f"{phase}_loss"].append(loss_sum / size)
            history[f"{phase}_acc"].append(acc.item())
            if phase == "val" and acc > best_acc:
                best_acc, best_weights = acc, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    return model, history


for param in pretrained.parameters():
    param.requires_grad = False
pretrained.fc = nn.Linear(pretrained.fc.in_features, 2)
optimizer = torch.optim.SGD(pretrained.fc.parameters(), lr=0.01, momentum=0.9)
model, history = fit(pretrained, nn.CrossEntropyLoss(), optimizer, epochs=3)
