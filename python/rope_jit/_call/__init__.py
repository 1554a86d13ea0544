"""A call's arguments: its options, the shapes of its tensors, its streams and its arrays."""
