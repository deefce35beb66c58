"""`find` and `diff`."""
