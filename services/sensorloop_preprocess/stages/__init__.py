"""The stages of a chain. Each is set up for one camera, and then called with each picture."""
