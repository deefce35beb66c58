"""How soon data flows again after each service, and Redis, is killed."""
