"""A module for each format that `import` reads, with a function `read(source, intake)`."""
