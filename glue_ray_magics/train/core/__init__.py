"""What the session kernel and its training workers share. Knows no framework."""
