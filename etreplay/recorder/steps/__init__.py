"""Finding the steps of an unmodified script."""
