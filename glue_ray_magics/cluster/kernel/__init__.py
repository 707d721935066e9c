"""The session kernel: an IPython kernel that is the Ray driver."""
