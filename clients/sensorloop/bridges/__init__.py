"""Live sensors, as channels on the bus."""
