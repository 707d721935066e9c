"""A shared encoder trained with a triplet loss, then with in-batch contrastive negatives."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(16)
items = torch.randn(92, 12)
triplets = TensorDataset(items, items + 0.6 * torch.randn(92, 12), items.roll(1, 0))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(12, 16), nn.PReLU(), nn.Linear(16, 6))

    def forward(self, x):
        return F.normalize(self.layers(x), dim=1)


model = Encoder()

# %% train
loader = DataLoader(triplets, batch_size=15, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
triplet_loss = nn.TripletMarginLoss(margin=0.8)
history = {"triplet": [], "contrastive": []}
for _ in range(2):
    total = 0.0
    for anchor, positive, negative in shard(loader):
        optimizer.zero_grad()
        loss = triplet_loss(model(anchor), model(positive), model(negative))
        loss.backward()
        optimizer.step()
        total += loss.item()
    history["triplet"].append(total / len(loader))

for _ in range(2):
    total = 0.0
    for anchor, positive, _negative in shard(loader):
        optimizer.zero_grad()
        similarity = model(anchor) @ model(positive).T / 0.5
        loss = F.cross_entropy(similarity, torch.arange(len(anchor)))
        loss.backward()
        optimizer.step()
        total += loss.item()
    history["contrastive"].append(total / len(loader))
