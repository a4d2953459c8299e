"""Command lines of the motion models."""
