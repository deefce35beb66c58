"""A long run of a vehicle's load through every service, among clients that misbehave."""
