"""A bag-of-words text classifier with offsets and sparse gradients."""

# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(6)
vocab = {f"word{i}": i for i in range(60)}
articles = []
for _ in range(113):
    topic = torch.randint(3, ()).item()
    ids = torch.randint(15 * topic, 15 * topic + 30, (torch.randint(3, 12, ()).item(),))
    articles.append((topic, " ".join(f"word{i}" for i in ids.tolist())))


def collate_batch(batch):
    labels, tokens, offsets = [], [], []
    for label, text in batch:
        labels.append(label)
        offsets.append(len(tokens))
        tokens.extend(vocab[word] for word in text.split())
    return torch.tensor(labels), torch.tensor(tokens), torch.tensor(offsets)


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.EmbeddingBag(len(vocab), 8, sparse=True)
        self.fc = nn.Linear(8, 3)
        self.embedding.weight.data.uniform_(-0.5, 0.5)

    def forward(self, text, offsets):
        return self.fc(self.embedding(text, offsets))


model = TextClassifier()
loader = DataLoader(articles, batch_size=16, shuffle=True, collate_fn=collate_batch)

# %% train
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
history = {"loss": [], "accuracy": []}
for _ in range(3):
    losses, correct, count = [], 0, 0
    for label, text, offsets in shard(loader):
        optimizer.zero_grad()
        logits = model(text, offsets)
        loss = criterion(logits, label)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        correct += (logits.argmax(1) == label).sum().item()
        count += label.size(0)
    history["loss"].append(sum(losses) / len(losses))
    history["accuracy"].append(correct / count)
