"""`doctor`: checks of this host, each of whose problems comes with its cure."""
