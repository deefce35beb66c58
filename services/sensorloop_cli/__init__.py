"""The `sensorloop` command: the one layer that knows all services."""
