"""The one trainer behind `asrloss train` and `asrloss demo`; needs the `recipes` extra."""
