"""What each command costs in time, memory and output."""
