"""The segment model: a linear dynamic model for each phone (Frankel & King, 2007)."""
