"""Session kernel: placing, starting and following a group of workers. Knows no framework."""
