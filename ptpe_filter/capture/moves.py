"""Operations that only move elements about, and so run on the value ids."""

# For each, the arguments that hold data. Any other tensor is an index.
MOVES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("cat", "stack", "block_diag"), ("tensors",)),
    **dict.fromkeys(("select_scatter", "slice_scatter", "scatter"), ("self", "src", "value")),
    **dict.fromkeys(("masked_fill", "index_fill", "constant_pad_nd"), ("self", "value")),
    **dict.fromkeys(
        (
            *("index", "index_select", "gather", "take", "masked_select", "flip", "roll", "repeat"),
            *("reflection_pad1d", "replication_pad1d", "reflection_pad2d", "replication_pad2d", "clone"),
        ),
        ("self",),
    ),
    "embedding": ("weight",),
    "index_put": ("self", "values"),
    "index_copy": ("self", "source"),
}
