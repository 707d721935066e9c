"""A small colour-image CNN fed by two loader processes, with per-class accuracy."""

# %% setup
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(1)
rng = np.random.default_rng(1)


class Pictures(Dataset):
    def __init__(self, n):
        self.labels = rng.integers(0, 3, n)
        self.images = rng.integers(0, 180, (n, 12, 12, 3), dtype=np.uint8)
        for image, label in zip(self.images, self.labels, strict=True):
            image[:, :, label] += 60

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = torch.from_numpy(self.images[index]).permute(2, 0, 1) / 255
        return (image - 0.5) / 0.5, int(self.labels[index])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 4, 3, padding=1)
        self.conv2 = nn.Conv2d(4, 8, 3, padding=1)
        self.pool = nn.MaxPool2d(2)
        self.fc = nn.Linear(8 * 3 * 3, 3)

    def forward(self, x):
        x = self.pool(F.relu(self.conv1(x)))
        x = self.pool(F.relu(self.conv2(x)))
        x = x.view(x.size(0), -1)
        return self.fc(x)


trainloader = DataLoader(Pictures(97), batch_size=16, shuffle=True, num_workers=2)
testloader = DataLoader(Pictures(50), batch_size=16)
model = Net()
criterion = nn.CrossEntropyLoss()
optimizer = optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

# %% train
history = {"loss": []}
for _ in range(2):
    running_loss = 0.0
    for data in shard(trainloader):
        inputs, labels = data
        optimizer.zero_grad()
        loss = criterion(model(inputs), labels)
        loss.backward()
        optimizer.step()
        running_loss += loss.item()
    history["loss"].append(running_loss / len(trainloader))

hits, seen = [0] * 3, [0] * 3
with torch.no_grad():
    for images, labels in shard(testloader):
        _, predicted = torch.max(model(images), 1)
        for label, guess in zip(labels, predicted, strict=True):
            seen[label] += 1
            if label == guess:
                hits[label] += 1
history["class_accuracy"] = [hits[c] / seen[c] for c in range(3)]
