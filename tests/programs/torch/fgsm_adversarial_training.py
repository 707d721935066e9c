"""Train a spectrally normalised classifier on clean and FGSM-perturbed inputs."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(19)
labels = torch.randint(3, (145,))
pixels = (torch.rand(3, 16)[labels] + 0.15 * torch.randn(145, 16)).clamp(0, 1)
dataset = TensorDataset(pixels, labels)


def fgsm(model, x, y, epsilon):
    x = x.clone().requires_grad_(True)
    model.zero_grad()
    F.cross_entropy(model(x), y).backward()
    return (x + epsilon * x.grad.sign()).clamp(0, 1).detach()


# %% train
loader = DataLoader(dataset, batch_size=24, shuffle=True)
model = nn.Sequential(spectral_norm(nn.Linear(16, 12)), nn.ELU(), nn.Linear(12, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
history = {"loss": [], "robust_accuracy": []}
for _ in range(3):
    model.train()
    total = 0.0
    for x, y in shard(loader):
        adversarial = fgsm(model, x, y, 0.05)
        optimizer.zero_grad()
        loss = (F.cross_entropy(model(x), y) + F.cross_entropy(model(adversarial), y)) / 2
        loss.backward()
        optimizer.step()
        total += loss.item() * x.size(0)
    history["loss"].append(total / len(dataset))

    model.eval()
    correct = 0
    for x, y in shard(DataLoader(dataset, batch_size=50)):
        correct += (model(fgsm(model, x, y, 0.05)).argmax(1) == y).sum().item()
    history["robust_accuracy"].append(correct / len(dataset))
