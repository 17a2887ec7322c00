"""Public sample files, which lie beside the checkout if anywhere."""

import pytest
from locations import ROOT

SHARED = ROOT.parent / "shared" / "data"
FORMATS = SHARED / "formats"

needs_samples = pytest.mark.skipif(not FORMATS.is_dir(), reason="the sample files are absent")
