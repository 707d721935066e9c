"""A GRU encoder and attention decoder that reverse sequences, with random teacher forcing."""

# %% setup
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(8)
random.seed(8)
VOCAB, HIDDEN, START = 12, 12, 0
sources = torch.randint(1, VOCAB, (66, 5))
loader = DataLoader(TensorDataset(sources, sources.flip(1)), batch_size=16, shuffle=True)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        self.gru = nn.GRU(HIDDEN, HIDDEN, batch_first=True)

    def forward(self, source):
        return self.gru(self.embed(source))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        self.gru = nn.GRU(2 * HIDDEN, HIDDEN, batch_first=True)
        self.out = nn.Linear(HIDDEN, VOCAB)

    def forward(self, token, hidden, memory):
        attention = torch.bmm(hidden.transpose(0, 1), memory.transpose(1, 2)).softmax(-1)
        step = torch.cat([self.embed(token).unsqueeze(1), attention @ memory], dim=2)
        output, hidden = self.gru(step, hidden)
        return F.log_softmax(self.out(output.squeeze(1)), dim=1), hidden


# %% train
encoder, decoder = Encoder(), Decoder()
encoder_optimizer = torch.optim.Adam(encoder.parameters(), lr=0.003)
decoder_optimizer = torch.optim.Adam(decoder.parameters(), lr=0.003)
criterion = nn.NLLLoss()
history = {"loss": []}
for _ in range(3):
    total = 0.0
    for source, target in shard(loader):
        encoder_optimizer.zero_grad()
        decoder_optimizer.zero_grad()
        memory, hidden = encoder(source)
        token = torch.full((source.size(0),), START)
        teacher_forcing = random.random() < 0.5
        loss = 0
        for t in range(target.size(1)):
            log_probs, hidden = decoder(token, hidden, memory)
            loss += criterion(log_probs, target[:, t])
            token = target[:, t] if teacher_forcing else log_probs.argmax(1).detach()
        loss.backward()
        encoder_optimizer.step()
        decoder_optimizer.step()
        total += loss.item() / target.size(1)
    history["loss"].append(total / len(loader))
model = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
