"""Public sample files, which lie beside the checkout if anywhere."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared" / "data"
FORMATS = SHARED / "formats"

needs_samples = pytest.mark.skipif(not FORMATS.is_dir(), reason="the sample files are absent")
