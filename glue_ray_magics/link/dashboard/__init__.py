"""The link through a Ray dashboard's port, for both of its ends."""
