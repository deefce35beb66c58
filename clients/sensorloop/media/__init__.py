"""Pixel formats and decoders."""
