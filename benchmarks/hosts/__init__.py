"""Samples between two hosts, here two buses on loopback."""
