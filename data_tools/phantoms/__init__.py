"""Generated patients, for trying everything without data."""
