"""Forced alignment: phones from a flat start, then boundaries with their posteriors."""
