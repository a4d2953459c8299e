"""Frames in and landmarks out, over OpenIGTLink."""
