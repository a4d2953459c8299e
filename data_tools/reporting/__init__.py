"""Tables, tests and pictures."""
