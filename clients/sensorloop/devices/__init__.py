"""Channels as devices, for programs that know nothing of sensorloop."""
