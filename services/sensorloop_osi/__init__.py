"""The OSI service: ground truth in, sensor data out."""
