"""What every criterion shares."""
