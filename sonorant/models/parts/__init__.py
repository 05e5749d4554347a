"""Pieces of a model that sample their own sites, and combine freely."""
