"""`view`: channels for Foxglove and Lichtblick."""
