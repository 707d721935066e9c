"""Agent: the process on the head node that owns a session and keeps its message log."""
