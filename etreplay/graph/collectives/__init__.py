"""Reading collectives, placing their waits, and matching them across ranks."""
