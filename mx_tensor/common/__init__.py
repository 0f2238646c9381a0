"""What several layers need, and that knows nothing of MX."""
