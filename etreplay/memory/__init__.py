"""Tensor memory. Read in this order:

plan   the peak by the recorded shapes, with the blocks that the original held and no op shows
peak   whether that fits here, and the peak as torch's allocator measures it
parts  what a result says of the peak: its kinds, its modules and its largest tensors

`graph/allocations.py` ties the recorder's allocations to a graph's buffers beforehand.
"""
