"""Finding nvcc, choosing architectures, and what nvcc makes of the kernels."""

import importlib.util
import os
import re
import runpy
from types import SimpleNamespace

import pytest
from locations import ROOT

cuda = SimpleNamespace(**runpy.run_path(str(ROOT / "cpp/cuda/build.py")))
SUPPORTED = [52, 70, 75, 80, 86, 89, 90, 120]


@pytest.mark.parametrize(
    ("listed", "machine", "ptx"),
    [
        ("", [75, 80, 86, 89, 90, 120], [75]),
        ("9.0", [90], []),
        ("7.0 8.0;8.6+PTX", [80, 86], [86]),
        ("9.0a;12.0+PTX", [90, 120], [120]),
        ("Ampere;7.5", [75, 80, 86], [86]),
    ],
)
def test_architectures(monkeypatch, listed, machine, ptx):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert cuda.choose_architectures(SUPPORTED) == (machine, ptx)


@pytest.mark.parametrize(
    ("listed", "cause"), [("sm_90", "'sm_90'"), ("10.0", "does not know"), ("7.0", "7.5 or later")]
)
def test_architectures_that_cannot_be_built(monkeypatch, listed, cause):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(cuda.CudaError, match=cause):
        cuda.choose_architectures(SUPPORTED)


def test_the_switch(monkeypatch):
    for value, wanted in (("", None), ("0", False), ("1", True)):
        monkeypatch.setenv("ASRLOSS_CUDA", value)
        assert cuda.wanted() is wanted
    monkeypatch.setenv("ASRLOSS_CUDA", "yes")
    with pytest.raises(cuda.CudaError, match="'yes'"):
        cuda.wanted()


def test_where_nvcc_is_found(monkeypatch, tmp_path):
    places = [tmp_path / each / "nvcc" for each in ("home/bin", "path", "site/nvidia/cu13/bin")]
    for place in places:
        place.parent.mkdir(parents=True)
        place.touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr("sys.path", [])
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path / "site"))
    for place in places:
        assert cuda.find_nvcc() == str(place)
        place.unlink()
    assert cuda.find_nvcc() is None


@pytest.mark.skipif(
    cuda.find_nvcc() is None and os.environ.get("ASRLOSS_CUDA") != "1", reason="needs nvcc"
)
def test_every_kernel_compiles_for_every_card_and_spills_nothing(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    flags = ["-Xptxas=-v", "--Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"]
    report = cuda.build(cuda.find_nvcc(), tmp_path / "_kernels.so", tmp_path, flags)
    entries = re.findall(r"entry function '(\S+)' for '(sm_\d+)'", report)
    sources = "".join(path.read_text() for path in cuda.HERE.glob("*.cu"))
    names = set(re.findall(r"__global__ void(?: __launch_bounds__\(.*\))?\s+(\w+)\(", sources))
    assert len(names) == sources.count("__global__")

    spec = importlib.util.spec_from_file_location("_kernels", tmp_path / "_kernels.so")
    built = importlib.util.module_from_spec(spec)  # This needs no driver.
    *cards, ptx = built.architectures.split()
    assert {"sm_75", "sm_90"} < set(cards)
    assert ptx == "compute_75"
    for card in cards:
        compiled = " ".join(entry for entry, target in entries if target == card)
        assert [name for name in names if name not in compiled] == []
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", report)
    assert len(spills) >= 2 * len(entries)
    assert set(spills) == {"0"}
