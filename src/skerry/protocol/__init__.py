"""The state machine that islands run, and its messages. No sockets, clock, randomness or torch."""
