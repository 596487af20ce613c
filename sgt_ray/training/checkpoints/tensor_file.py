"""A safetensors file as a stream, which can be hashed and uploaded as it is written.

Their library writes only to a path, or to a second copy in memory.
"""

import json
from collections.abc import Mapping
from itertools import accumulate

import torch

_DTYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
"""The names of the dtypes, in the file's order: widest first, which keeps each tensor aligned."""
_PIECE_BYTES = 4 << 20


def pieces_of(tensors: Mapping[str, torch.Tensor]) -> list[memoryview]:
    """Give the file's bytes, as views of the tensors, which must be contiguous and on the CPU."""
    names = sorted(tensors, key=lambda name: (list(_DTYPES).index(tensors[name].dtype), name))
    ends = accumulate(tensors[name].nbytes for name in names)
    entries = {
        name: {
            "dtype": _DTYPES[tensors[name].dtype],
            "shape": list(tensors[name].shape),
            "data_offsets": [end - tensors[name].nbytes, end],
        }
        for name, end in zip(names, ends, strict=True)
    }
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    pieces = [memoryview(len(header).to_bytes(8, "little") + header)]
    for name in filter(lambda name: tensors[name].nbytes, names):
        content = tensors[name].reshape(-1).view(torch.uint8).numpy().data
        pieces += (content[at : at + _PIECE_BYTES] for at in range(0, len(content), _PIECE_BYTES))
    return pieces
