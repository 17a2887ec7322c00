"""The criteria: each builds graphs, scores them and reduces. Private; import from `asrloss`."""
