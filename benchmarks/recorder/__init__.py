"""The recorder beside MCAP."""
