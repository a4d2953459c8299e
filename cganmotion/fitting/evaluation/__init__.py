"""Fits whose answers are known: scoring them, and learning a calibration from them."""
