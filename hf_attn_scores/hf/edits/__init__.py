"""What `edit` and `patch` do in each layer: positions become the kernel's `Edits`, and functions are applied."""
