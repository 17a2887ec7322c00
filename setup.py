"""Builds the C++ engine, and its CUDA kernels if it can. The metadata is in pyproject.toml."""

import copy
import os
import runpy
import tempfile
import warnings
import zipfile
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import Extension, find_packages, setup
from setuptools.errors import CompileError, LinkError

# No -march, since the kernels are chosen at run time. No fast-math, since -inf is a value. No
# contraction, so that vectors of different widths give the same bits.
FLAGS = [
    "-ffp-contract=off",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-fno-strict-aliasing",
]

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The warning is meant for headers, which joined sources look like.
SANITIZED_FLAGS = ["-O1", "-g1", "-Wno-subobject-linkage", *SANITIZERS]
SANITIZES = bool(os.environ.get("ASRLOSS_SANITIZE"))  # for `make sanitize`
WHEEL = os.environ.get("ASRLOSS_ENGINE_FROM")  # for CI: one that was built from these sources
CUDA = runpy.run_path("cpp/cuda/build.py")
ENGINE, KERNELS = "asrloss.engine._native", "asrloss.engine._kernels"
MOST_JOBS = 8


class BuildEngine(build_ext):
    """Uses OpenMP if the compiler has it, and nvcc if there is one."""

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                return False
        return True

    def with_sources_joined(self, engine: Extension) -> Extension:
        """Compiles cpp/python as few units, since pybind11 costs each unit more than its own code.

        Under the sanitizers so does the standard library, and every folder but the kernels' is
        joined. So the names in a folder's unnamed namespaces must differ from file to file.
        """
        jobs = int(os.environ.get("MAX_JOBS") or 0) or min(os.cpu_count() or 1, MOST_JOBS)
        folders: dict[str, list[str]] = {}
        for path in engine.sources:
            folders.setdefault(Path(path).parent.name, []).append(path)
        joined = copy.copy(engine)
        joined.sources, joined.depends = [], [*engine.depends, *engine.sources]
        for folder, paths in folders.items():
            if folder == "python" or (SANITIZES and folder != "simd"):
                count = min(max(jobs // 2, 1), len(paths))
                paths = [self.write_unit(folder, i, paths[i::count]) for i in range(count)]
            joined.sources += paths
        return joined

    def write_unit(self, folder: str, index: int, paths: list[str]) -> str:
        unit = Path(self.build_temp, f"{folder}{index}.cpp")
        unit.parent.mkdir(parents=True, exist_ok=True)
        text = "".join(f'#include "{folder}/{Path(path).name}"\n' for path in paths)
        if SANITIZES and folder == "python":  # Optimising it would take longer than it then runs.
            text = f'#pragma GCC optimize("O0")\n{text}'
        if not unit.exists() or unit.read_text() != text:  # Or it would always be out of date.
            unit.write_text(text)
        return str(unit)

    def run(self) -> None:
        if self.inplace:  # Kernels from an earlier build would not fit this engine.
            Path(self.get_ext_fullpath(KERNELS)).unlink(missing_ok=True)
        super().run()

    def build_extensions(self) -> None:
        if self.has_openmp():
            for extension in self.extensions:
                extension.extra_compile_args.append("-fopenmp")
                extension.extra_link_args.append("-fopenmp")
        else:
            warnings.warn(
                "The compiler lacks OpenMP, so asrloss will use one thread.", stacklevel=1
            )
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        if WHEEL:
            with zipfile.ZipFile(WHEEL) as wheel:
                wheel.extract(self.get_ext_filename(extension.name), self.build_lib)
            return
        if extension.name == ENGINE:
            super().build_extension(self.with_sources_joined(extension))
            return
        output = Path(self.get_ext_fullpath(KERNELS))
        output.unlink(missing_ok=True)
        wanted, nvcc = CUDA["wanted"](), CUDA["find_nvcc"]()
        if nvcc is None and wanted:
            raise SystemExit("ASRLOSS_CUDA=1, but there is no nvcc in CUDA_HOME, on PATH or in pip")
        if nvcc is None or wanted is False:
            return
        try:
            print(CUDA["build"](nvcc, output, Path(self.build_temp)))
        except CUDA["CudaError"] as error:
            if wanted:
                raise SystemExit(f"ASRLOSS_CUDA=1, but {error}") from None
            warnings.warn(f"asrloss is built without CUDA, since {error}", stacklevel=1)


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("cpp").rglob(pattern))


ParallelCompile("MAX_JOBS", max=MOST_JOBS).install()
setup(
    packages=[*find_packages(include=["asrloss*"]), "asrloss.configs"],
    package_dir={"asrloss": "asrloss", "asrloss.configs": "configs"},
    package_data={
        "asrloss": ["py.typed"],
        "asrloss.engine": ["*.pyi"],
        "asrloss.evaluation.comparing": ["*.html"],
        "asrloss.configs": ["*.yaml"],
    },
    ext_modules=[
        Pybind11Extension(
            ENGINE,
            sources("*.cpp"),
            depends=sources("*.h"),
            include_dirs=["cpp"],
            cxx_std=17,
            extra_compile_args=[*FLAGS, *(SANITIZED_FLAGS if SANITIZES else ["-O3"])],
            extra_link_args=list(SANITIZERS) if SANITIZES else [],
        ),
        Extension(KERNELS, [], optional=True),
    ],
    cmdclass={"build_ext": BuildEngine},
)
