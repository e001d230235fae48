"""What a schema does not say about an op: hidden writes, valid inputs, substitutes, FLOPs."""
