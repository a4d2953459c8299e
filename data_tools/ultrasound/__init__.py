"""Annotations, the detector's canvas, contours, and their conversion to records."""
