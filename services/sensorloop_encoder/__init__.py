"""The encoder service: camera frames in, compressed packets out."""
