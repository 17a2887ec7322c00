"""Using trained models: the end of a run, `asrloss decode` and `asrloss align`."""
