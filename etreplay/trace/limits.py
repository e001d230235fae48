"""How far a file may go before it is refused. Each limit lies well above real use."""

GIB = 1 << 30
MIB = 1 << 20

UNPACKED_BYTES = 64 * GIB  # Of one file, and of one archive.
UNPACK_RATIO = 300  # Real traces shrink 15 to 60 times; deflate's ceiling is about 1,000.
UNPACK_RATIO_FREE_BYTES = 256 * MIB  # Below this size any ratio passes.
MEMORY_SHARE = 0.5  # Of what is free, for reading one file. What follows takes at least as much again.
ARCHIVE_DEPTH = 3
FILES = 200_000  # In one folder tree or archive.
ITEM_BYTES = 64 * MIB  # One node, event or header.
RESOURCE_BYTES = 2 * GIB
ARGUMENT_DEPTH = 32
TENSOR_DIMENSIONS = 64
TENSOR_ELEMENTS = 1 << 48
WORLD_SIZE = 1 << 20
MODULE_DEPTH = 64
