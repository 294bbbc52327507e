"""The GPU path, checked with no GPU. Importing `device` changes torch for good, so this folder runs on its own."""
