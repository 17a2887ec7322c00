"""Testing, decoding and aligning with trained models, and the experiments that end in a test."""
