"""torch's objects for the dtypes, layouts and memory formats that a trace writes as names or numbers."""

import torch

from etreplay.core.dtypes import DTYPES

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}

ENUMS: dict[str, dict[int, object]] = {
    "ScalarType": dict(enumerate(TORCH_DTYPES.values())),
    "Layout": {
        0: torch.strided,
        1: torch.sparse_coo,
        2: torch.sparse_csr,
        4: torch.sparse_csc,
        5: torch.sparse_bsr,
        6: torch.sparse_bsc,
        7: torch.jagged,
    },
    "MemoryFormat": dict(
        enumerate(
            (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
        )
    ),
}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
