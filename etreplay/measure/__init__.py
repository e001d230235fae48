"""The measurements of one rank, and the Result that they fill in."""
