"""A job of several ranks: starting them, and what each does together with the others."""
