"""Files and messages that others have defined."""
