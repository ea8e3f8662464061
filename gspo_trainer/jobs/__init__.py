"""What one rank does for each command."""
