"""What runs in place of an op that the replay's device lacks. Importing this package registers it all.

A substitute gives the outputs of the recorded kernel in that kernel's shapes, dtypes and memory layout,
because later views depend on them. It returns None for an output that has no counterpart here, such as
a random state or a workspace, and never reads one.
"""

from etreplay.operators.substitutes import (  # noqa: F401
    attention,
    batch_norm,
    convolution,
    matrix,
    misc,
    normalization,
    recurrent,
)
