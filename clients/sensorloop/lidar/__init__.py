"""Lidars' own packets, which are kept as they came and decoded on reading."""
