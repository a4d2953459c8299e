"""Command lines of the landmark detector."""
