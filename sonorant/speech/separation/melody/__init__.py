"""The melody tracker: a hidden Markov chain over pitches, scored by a small network."""
