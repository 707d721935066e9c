"""The one table of settings, its parsers, and where each value came from."""
