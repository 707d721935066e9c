"""PyTorch under `%%distributed`. `framework.py` is the way in, and `member.py` ties it together."""
