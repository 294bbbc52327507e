"""What a map is made of: nodes that can each compute any block of themselves, and a record of their origin."""
