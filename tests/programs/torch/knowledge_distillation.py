"""Train a teacher, then distil it into a student on labelled and unlabelled batches."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(12)
features = torch.randn(110, 10)
labels = (features @ torch.randn(10, 4)).argmax(1)
labelled = DataLoader(TensorDataset(features, labels), batch_size=18, shuffle=True)
unlabelled = DataLoader(torch.randn(200, 10), batch_size=25, shuffle=True)
teacher = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 4))

# %% train
history = {"teacher_loss": [], "student_loss": []}
optimizer = torch.optim.Adam(teacher.parameters(), lr=0.01)
for _ in range(2):
    total = 0.0
    for x, y in shard(labelled):
        optimizer.zero_grad()
        loss = F.cross_entropy(teacher(x), y)
        loss.backward()
        optimizer.step()
        total += loss.item()
    history["teacher_loss"].append(total / len(labelled))

teacher.eval()
student = nn.Sequential(nn.Linear(10, 8), nn.ReLU(), nn.Linear(8, 4))
optimizer = torch.optim.Adam(student.parameters(), lr=0.005)
divergence = nn.KLDivLoss(reduction="batchmean")
T, alpha = 2.0, 0.6
for _ in range(3):
    total = 0.0
    for (x, y), extra in zip(shard(labelled), shard(unlabelled), strict=False):
        with torch.no_grad():
            soft_targets = F.softmax(teacher(extra) / T, dim=1)
        soft = divergence(F.log_softmax(student(extra) / T, dim=1), soft_targets) * T**2
        loss = alpha * soft + (1 - alpha) * F.cross_entropy(student(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    history["student_loss"].append(total / len(labelled))
model = nn.ModuleDict({"teacher": teacher, "student": student})
