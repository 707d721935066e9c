"""A feed-forward image classifier with train() and test() functions."""

# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
templates = torch.randn(4, 1, 6, 6)


def make_data(n):
    labels = torch.randint(4, (n,))
    return TensorDataset(templates[labels] + torch.randn(n, 1, 6, 6), labels)


train_loader = DataLoader(make_data(161), batch_size=32, shuffle=True)
test_loader = DataLoader(make_data(66), batch_size=32)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.flatten = nn.Flatten()
        self.layers = nn.Sequential(nn.Linear(36, 24), nn.ReLU(), nn.Linear(24, 4))

    def forward(self, x):
        return self.layers(self.flatten(x))


# %% train
def train(loader, model, loss_fn, optimizer):
    model.train()
    total = 0.0
    for batch, (x, y) in enumerate(shard(loader)):
        x, y = x.to(device), y.to(device)
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
        if batch % 3 == 0:
            print(f"batch {batch}: loss {loss.item():.4f}")
    return total / len(loader)


def test(loader, model, loss_fn):
    model.eval()
    total, correct = 0.0, 0
    with torch.no_grad():
        for x, y in shard(loader):
            x, y = x.to(device), y.to(device)
            logits = model(x)
            total += loss_fn(logits, y).item()
            correct += (logits.argmax(1) == y).float().sum().item()
    return total / len(loader), correct / len(loader.dataset)


model = Classifier().to(device)
loss_fn = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
history = {"train_loss": [], "test_loss": [], "accuracy": []}
for _ in range(3):
    history["train_loss"].append(train(train_loader, model, loss_fn, optimizer))
    test_loss, accuracy = test(test_loader, model, loss_fn)
    history["test_loss"].append(test_loss)
    history["accuracy"].append(accuracy)
