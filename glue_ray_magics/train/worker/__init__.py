"""Training worker: the actor, its namespace, its output and its files. Knows no framework."""
