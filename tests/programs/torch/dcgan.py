"""A convolutional GAN with one optimizer for each network."""

# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(9)
LATENT = 6
images = torch.tanh(torch.randn(70, 1, 8, 1) + torch.randn(70, 1, 1, 8))
loader = DataLoader(TensorDataset(images), batch_size=16, shuffle=True)


def init_weights(module):
    if isinstance(module, (nn.Conv2d, nn.ConvTranspose2d)):
        nn.init.normal_(module.weight, 0.0, 0.02)


generator = nn.Sequential(
    nn.ConvTranspose2d(LATENT, 8, 4, bias=False),
    nn.BatchNorm2d(8),
    nn.ReLU(True),
    nn.ConvTranspose2d(8, 1, 4, 2, 1, bias=False),
    nn.Tanh(),
).apply(init_weights)
discriminator = nn.Sequential(
    nn.Conv2d(1, 8, 4, 2, 1, bias=False),
    nn.BatchNorm2d(8),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(8, 1, 4, bias=False),
    nn.Sigmoid(),
).apply(init_weights)

# %% train
criterion = nn.BCELoss()
opt_d = torch.optim.Adam(discriminator.parameters(), lr=5e-4, betas=(0.5, 0.999))
opt_g = torch.optim.Adam(generator.parameters(), lr=5e-4, betas=(0.5, 0.999))
history = {"d_loss": [], "g_loss": [], "real_score": []}
for _ in range(2):
    for data in shard(loader):
        real = data[0]
        n = real.size(0)
        discriminator.zero_grad()
        label = torch.ones(n)
        real_scores = discriminator(real).view(-1)
        real_loss = criterion(real_scores, label)
        real_loss.backward()
        fake = generator(torch.randn(n, LATENT, 1, 1))
        label.fill_(0.0)
        fake_loss = criterion(discriminator(fake.detach()).view(-1), label)
        fake_loss.backward()
        opt_d.step()

        generator.zero_grad()
        label.fill_(1.0)
        g_loss = criterion(discriminator(fake).view(-1), label)
        g_loss.backward()
        opt_g.step()

        history["d_loss"].append((real_loss + fake_loss).item())
        history["g_loss"].append(g_loss.item())
        history["real_score"].append(real_scores.mean().item())
model = nn.ModuleList([generator, discriminator])
