"""The layouts in which a corpus can come, each read into one form."""
