"""The `asrloss` command: it parses and prints, nothing else."""
