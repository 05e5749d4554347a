"""Tables as people keep them, from their cells to sequences of frames."""
