"""Find a job's files, read each format into one Trace, and link Kineto events."""
