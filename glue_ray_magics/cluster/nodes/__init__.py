"""Every Ray worker: what runs as it starts, and how its node gets the session's packages."""
