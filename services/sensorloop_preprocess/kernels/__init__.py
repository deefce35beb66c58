"""Pixel formulas, each written once, and the two processors that compile and run them."""
