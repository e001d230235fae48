"""The IR that runs: a step as straight-line code.

`lowering` turns a Graph into a Program, `passes` turn one Program into another, and `codegen` writes the
Python that is both run and exported. Only `lowering` knows of graphs.
"""
