"""A Ray cluster of several nodes on this machine, owned by one session."""
