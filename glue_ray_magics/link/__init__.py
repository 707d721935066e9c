"""What both sides share. Runs on Python 3.9."""
