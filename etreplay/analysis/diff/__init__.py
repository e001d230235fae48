"""Where the difference between two results comes from."""
