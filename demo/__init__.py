"""`make demo`: both models, and the chain that joins them, on phantoms."""
