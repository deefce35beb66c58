"""Decoding messages, lidar packets and CAN frames, beside each format's own library."""
