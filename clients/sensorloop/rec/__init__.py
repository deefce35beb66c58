"""ADAS-REC files. docs/adas-rec.md is the specification."""
