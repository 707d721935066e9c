"""A variational autoencoder whose reconstruction and KL losses are summed over the batch."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(10)
images = torch.sigmoid(torch.randn(130, 3) @ torch.randn(3, 25) - 1).view(-1, 1, 5, 5)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(25, 16), nn.ReLU(), nn.Linear(16, 6))
        self.decoder = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 25), nn.Sigmoid())

    def forward(self, x):
        mu, logvar = self.encoder(x.view(-1, 25)).chunk(2, dim=1)
        z = mu + torch.randn_like(mu) * (logvar / 2).exp()
        return self.decoder(z), mu, logvar


def negative_elbo(recon, x, mu, logvar):
    error = F.binary_cross_entropy(recon, x.view(-1, 25), reduction="sum")
    kl = 0.5 * torch.sum(mu**2 + logvar.exp() - logvar - 1)
    return error + kl


model = VAE()
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
loader = DataLoader(images, batch_size=32, shuffle=True)

# %% train
history = {"loss": []}
for _ in range(3):
    total = 0.0
    for x in shard(loader):
        optimizer.zero_grad()
        recon, mu, logvar = model(x)
        loss = negative_elbo(recon, x, mu, logvar)
        loss.backward()
        total += loss.item()
        optimizer.step()
    history["loss"].append(total / len(loader.dataset))
