"""What a map takes along when it is saved, pickled or moved to another device: only the cells that it shows."""
