"""`preprocess`: a chain on files, without any service."""
