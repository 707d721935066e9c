"""Training worker: sources of rows, and how ranks share them out. Knows no framework."""
