"""Sessions on any Ray cluster, reached through its dashboard port alone. Never imports Ray."""
