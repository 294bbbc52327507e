"""The torch calls on a map, in a file for each subject."""
