import importlib.util

import pytest


@pytest.fixture
def shell(warm_shell, tmp_path, monkeypatch):
    """The warm shell in a folder of its own, with 49 rows `x` and `y`, and their `labels`."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed; run make setup-full")
    monkeypatch.chdir(tmp_path)
    before = set(warm_shell.names)
    warm_shell.run("""
        import torch, torch.nn as nn, torch.nn.functional as F
        from torch.utils.data import DataLoader, TensorDataset
        shard = lambda data: data
        torch.manual_seed(0)
        x = torch.randn(49, 4)
        y = x @ torch.tensor([[1.0], [-2.0], [3.0], [0.5]])
        labels = (y[:, 0] > 0).long() + (y[:, 0] > 3).long()
    """)
    yield warm_shell
    for name in set(warm_shell.names) - before:
        if not name.startswith("_"):
            del warm_shell.names[name]
