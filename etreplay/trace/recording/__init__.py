"""The files that etreplay writes beside a trace, or in its place."""
