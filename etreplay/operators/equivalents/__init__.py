"""torch's equivalents of other libraries' ops, which run where the library is absent.

Each family is one function, with a table of the ops that it stands for. `table.py` says how to read those.
"""

from etreplay.operators.equivalents import attention, collectives, embeddings, layers, optimizers, products  # noqa: F401
