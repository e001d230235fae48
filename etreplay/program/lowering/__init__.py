"""From a Graph to a Program: bind each op to a function, and decide what the inputs must hold."""
