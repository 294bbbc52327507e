"""AttentionMap: the lazy tensor, its operations, its readouts and its file format."""
