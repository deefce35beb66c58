"""Sensor models, beside one in plain Python."""
