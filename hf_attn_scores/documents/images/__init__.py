"""Opens pictures and scans, and finds the box in a picture that each of a model's tokens covers."""
