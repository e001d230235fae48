"""What the readers of all formats share: files as streams, damaged JSON, and process groups."""
