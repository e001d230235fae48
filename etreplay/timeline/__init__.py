"""When a step's work ran, and what bounds the step."""
