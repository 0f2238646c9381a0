"""What each format costs in each layer."""
