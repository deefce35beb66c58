"""What every service shares: configuration, serving, metrics and jobs."""
