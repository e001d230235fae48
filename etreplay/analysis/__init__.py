"""Analysis of results: a replay against the original run, and a new result against a base."""
