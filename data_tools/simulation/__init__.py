"""Finite-element training data from a gland mask."""
