"""The replay service: from the disk to the bus, on time."""
