"""Session kernel: its end of transfers and of the working folder."""
