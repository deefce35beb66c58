"""Testing an algorithm against a drive."""
