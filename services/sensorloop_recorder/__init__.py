"""The recorder service: from the bus to the disk."""
