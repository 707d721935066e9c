"""Class weights and a WeightedRandomSampler on skewed data, scored by recall."""

# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

torch.manual_seed(14)
labels = torch.multinomial(torch.tensor([0.75, 0.18, 0.07]), 202, replacement=True)
features = torch.randn(3, 6)[labels] + torch.randn(202, 6)
dataset = TensorDataset(features, labels)
counts = torch.bincount(labels)
class_weights = (counts.sum() / counts).sqrt()

# %% train
sampler = WeightedRandomSampler(class_weights[labels], num_samples=len(dataset))
loader = DataLoader(dataset, batch_size=25, sampler=sampler)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
criterion = nn.CrossEntropyLoss(weight=class_weights)
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.003)
history = {"loss": [], "macro_recall": []}
for _ in range(3):
    model.train()
    total = 0.0
    for x, y in shard(loader):
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        total += loss.item() * len(y)
    history["loss"].append(total / len(sampler))

    model.eval()
    guesses, truths = [], []
    with torch.inference_mode():
        for x, y in shard(DataLoader(dataset, batch_size=64)):
            guesses.append(model(x).argmax(1))
            truths.append(y)
    guesses, truths = torch.cat(guesses), torch.cat(truths)
    recalls = [(guesses[truths == c] == c).float().mean().item() for c in range(3)]
    history["macro_recall"].append(sum(recalls) / 3)
