"""A bidirectional LSTM tagger over padded, packed sentences."""

# %% setup
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(5)
VOCAB, TAGS, IGNORE = 30, 4, -100
sentences = [torch.randint(1, VOCAB, (n,)) for n in torch.randint(2, 11, (74,)).tolist()]
corpus = [(words, words % TAGS) for words in sentences]


def collate(batch):
    words, tags = zip(*batch, strict=True)
    lengths = torch.tensor([len(w) for w in words])
    return (
        pad_sequence(words, batch_first=True),
        pad_sequence(tags, batch_first=True, padding_value=IGNORE),
        lengths,
    )


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 10, batch_first=True, bidirectional=True)
        self.out = nn.Linear(20, TAGS)

    def forward(self, words, lengths):
        packed = pack_padded_sequence(
            self.embed(words), lengths, batch_first=True, enforce_sorted=False
        )
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.out(states)


# %% train
loader = DataLoader(corpus, batch_size=12, shuffle=True, collate_fn=collate)
model = Tagger()
criterion = nn.CrossEntropyLoss(ignore_index=IGNORE)
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
history = {"loss": [], "accuracy": []}
for _ in range(3):
    total, correct, tokens = 0.0, 0, 0
    for words, tags, lengths in shard(loader):
        model.zero_grad()
        scores = model(words, lengths)
        loss = criterion(scores.view(-1, TAGS), tags.view(-1))
        loss.backward()
        optimizer.step()
        mask = tags != IGNORE
        total += loss.item()
        correct += (scores.argmax(-1)[mask] == tags[mask]).sum().item()
        tokens += mask.sum().item()
    history["loss"].append(total / len(loader))
    history["accuracy"].append(correct / tokens)
