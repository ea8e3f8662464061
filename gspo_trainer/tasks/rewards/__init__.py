"""Loading and running rewards, and the built-in ones."""
