"""From transcripts to tokens, and back."""
