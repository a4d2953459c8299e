"""Command lines of the data tools."""
