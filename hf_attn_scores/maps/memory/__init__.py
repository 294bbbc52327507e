"""What a map has in place of storage, so that it and its views see the same writes, as plain tensors do."""
