"""`etreplay ab`: two set-ups, timed in turns by fresh workers."""
