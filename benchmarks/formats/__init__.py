"""`import` and `export`, beside each format's own library."""
