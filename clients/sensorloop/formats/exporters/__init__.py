"""A module for each format that `export` writes, with a function `write(outflow, path)`."""
