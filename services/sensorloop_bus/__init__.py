"""The bus: one on each host, between publishers and subscribers."""
