"""Finding a job's files, and telling which rank each is of."""
