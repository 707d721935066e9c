"""How the agent interrupts the session kernel, which both must agree on."""

import signal

# The kernel turns this into whatever SIGINT means at that moment; Ray takes SIGINT itself over.
INTERRUPT_SIGNAL = signal.SIGUSR2
# The requests that run the user's code: a cell, and a widget's callback.
INTERRUPTIBLE = ("execute_request", "comm_msg")
