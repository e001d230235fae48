"""Handing a step to other tools: as a script, a Chakra trace or a graph."""
