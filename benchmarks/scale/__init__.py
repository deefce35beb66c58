"""Every feature at its usual size and at ten times that, through each interface."""
