"""Playing episodes: a script says what happens in one, and the driver runs many over one engine."""
