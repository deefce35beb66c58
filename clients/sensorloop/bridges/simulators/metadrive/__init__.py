"""MetaDrive, in this process."""
