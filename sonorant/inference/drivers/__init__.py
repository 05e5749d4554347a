"""The six methods, and the steps that they share."""
