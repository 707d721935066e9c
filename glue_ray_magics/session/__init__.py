"""Settings and the life of a session. Knows nothing of IPython."""
