"""What each simulator bridge costs a step."""
