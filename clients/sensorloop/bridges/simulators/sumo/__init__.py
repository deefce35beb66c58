"""Eclipse SUMO, in this process."""
