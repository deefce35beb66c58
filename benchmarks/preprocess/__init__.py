"""Preprocessing 1080p frames, beside OpenCV, and on a GPU beside PyTorch."""
