"""A causal transformer language model with tied weights and gradient clipping."""

# %% setup
import math

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(7)
VOCAB, WIDTH, LENGTH = 20, 16, 8
tokens = torch.randint(1, 4, (83, LENGTH + 1)).cumsum(1) % VOCAB
dataset = TensorDataset(tokens[:, :-1], tokens[:, 1:])


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        nn.init.uniform_(self.embed.weight, -0.1, 0.1)
        angles = torch.arange(LENGTH)[:, None] / 100 ** torch.linspace(0, 1, WIDTH // 2)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1)[:, None])
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.0)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, VOCAB)
        self.head.weight = self.embed.weight

    def forward(self, src):
        mask = nn.Transformer.generate_square_subsequent_mask(len(src))
        x = self.embed(src) * math.sqrt(WIDTH) + self.positions[: len(src)]
        return self.head(self.encoder(x, mask))


# %% train
model = LanguageModel()
loader = DataLoader(dataset, batch_size=16, shuffle=True)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
history = {"loss": [], "perplexity": [], "grad_norm": []}
for _ in range(3):
    total = 0.0
    for source, target in shard(loader):
        output = model(source.t())
        loss = criterion(output.view(-1, VOCAB), target.t().reshape(-1))
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        total += loss.item()
        history["grad_norm"].append(norm.item())
    history["loss"].append(total / len(loader))
    history["perplexity"].append(math.exp(history["loss"][-1]))
