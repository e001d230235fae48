"""`etreplay compare` on recordings, and loops whose steps differ."""
