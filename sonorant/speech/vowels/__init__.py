"""From recordings and their TextGrids to one table of vowels."""
