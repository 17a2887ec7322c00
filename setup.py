"""Builds the C++ engine, with its CUDA kernels as text. The metadata is in pyproject.toml."""

import copy
import os
import zipfile
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import Extension, find_packages, setup

# No -march, since the kernels are chosen at run time. No fast-math, since -inf is a value. No
# contraction, so that vectors of different widths give the same bits.
FLAGS = [
    "-ffp-contract=off",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-Wno-subobject-linkage",  # It is meant for headers, which joined sources look like.
    "-Wno-unknown-warning-option",  # Clang lacks that one.
]

# Python's own flags would define signed overflow, and so hide it.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-wrapv"]
# The sanitized tests spend less time in these units than optimising them would take.
LIGHTLY_USED = {"python": "-O0", "criteria": "-Og", "device": "-Og", "lattices": "-Og"}
CHECKS_AS_CALLS = "--param=asan-instrumentation-with-call-threshold=0"  # the same, in less code
SANITIZES = bool(os.environ.get("ASRLOSS_SANITIZE"))  # for `make sanitize`
WHEEL = os.environ.get("ASRLOSS_ENGINE_FROM")  # for CI: one that was built from these sources
# What the device's code includes from outside cpp/cuda.
SHARED = [
    f"cpp/fsa/{name}.h" for name in ("portable", "reduction", "scoring", "totals", "transducer")
]
MOST_JOBS = 8


class BuildEngine(build_ext):
    """Compiles few, large units."""

    bindings_unit = "{}-python"  # setuptools takes them in the order of their names

    def with_sources_joined(self, engine: Extension) -> Extension:
        """Each folder is one unit, since the headers cost a file more than its own code.

        So the names in a folder's unnamed namespaces must differ from file to file. The bindings
        take a third of the time, so they start first, and half of the jobs share them. The files of
        cpp/cpu/simd stay apart: they compile the same headers for different processors.
        """
        jobs = int(os.environ.get("MAX_JOBS") or 0) or min(os.cpu_count() or 1, MOST_JOBS)
        folders: dict[Path, list[str]] = {}
        for path in engine.sources:
            folders.setdefault(Path(path).parent, []).append(path)
        bindings, apart = folders.pop(Path("cpp/python")), folders.pop(Path("cpp/cpu/simd"))
        count = min(max(jobs // 2, 1), len(bindings))
        units = {self.bindings_unit.format(i): bindings[i::count] for i in range(count)}
        units.update((folder.name, paths) for folder, paths in folders.items())
        joined = copy.copy(engine)
        joined.sources = [*(self.write_unit(*unit) for unit in units.items()), *apart]
        joined.sources.append(self.embed_kernels())
        joined.depends = [*engine.depends, *engine.sources]
        return joined

    def write_unit(self, name: str, paths: list[str]) -> str:
        text = "".join(f'#include "{path.removeprefix("cpp/")}"\n' for path in paths)
        return self.write(name, text)

    def embed_kernels(self) -> str:
        """The unit that cpp/device/embedded.h declares."""
        files = "".join(
            f'{{"{path.removeprefix("cpp/")}", R"text({Path(path).read_text("utf-8")})text"}},\n'
            for path in [*SHARED, *sources("cuda/*.h"), *sources("*.cu"), *sources("*.cuh")]
        )
        return self.write(
            "embedded",
            '#include "device/embedded.h"\nnamespace asrloss::device {\n'
            f"const EmbeddedFile kAll[] = {{\n{files}{{}}}};\n"
            "const EmbeddedFile* const kEmbeddedFiles = kAll;\n}\n",
        )

    def write(self, name: str, text: str) -> str:
        unit = Path(self.build_temp, f"{name}.cpp")
        unit.parent.mkdir(parents=True, exist_ok=True)
        if not unit.exists() or unit.read_text("utf-8") != text:  # Or it would be out of date.
            unit.write_text(text, "utf-8")
        return str(unit)

    def build_extension(self, extension: Extension) -> None:
        if WHEEL:
            with zipfile.ZipFile(WHEEL) as wheel:
                wheel.extract(self.get_ext_filename(extension.name), self.build_lib)
        else:
            super().build_extension(self.with_sources_joined(extension))


class BuildSanitized(BuildEngine):
    """For `make sanitize`, which runs on the machine that builds it."""

    # The linker keeps the first copy of an inline function, which should be an optimised one.
    bindings_unit = "python-{}"

    def with_sources_joined(self, engine: Extension) -> Extension:
        joined = super().with_sources_joined(engine)
        if "avx512f" not in Path("/proc/cpuinfo").read_text():  # Then no test can reach them.
            joined.sources.remove("cpp/cpu/simd/avx512.cpp")
            empty = "namespace asrloss::cpu::avx512 { const Kernels kernels{}; }"
            joined.sources.append(self.write("empty", f'#include "cpu/kernels.h"\n{empty}\n'))
        return joined

    def build_extension(self, extension: Extension) -> None:
        compile_unit = self.compiler._compile

        def compile_at_its_level(out: str, unit: str, suffix: str, *options: list[str]) -> None:
            before, after, preprocessor = options
            level = LIGHTLY_USED.get(Path(unit).stem.partition("-")[0])
            flags = [level, CHECKS_AS_CALLS] if level else ["-O1"]
            compile_unit(out, unit, suffix, before, [*after, *flags], preprocessor)

        self.compiler._compile = compile_at_its_level
        super().build_extension(extension)


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("cpp").rglob(pattern))


ParallelCompile("MAX_JOBS", max=MOST_JOBS).install()
setup(
    packages=[*find_packages(include=["asrloss*"]), "asrloss.configs"],
    package_dir={"asrloss": "asrloss", "asrloss_cli": "asrloss_cli", "asrloss.configs": "configs"},
    package_data={
        "asrloss": ["py.typed"],
        "asrloss.engine": ["*.pyi"],
        "asrloss.evaluation.comparing": ["*.html"],
        "asrloss.configs": ["*.yaml"],
    },
    ext_modules=[
        Pybind11Extension(
            "asrloss.engine._native",
            sources("*.cpp"),
            depends=[*sources("*.h"), *sources("*.cu"), *sources("*.cuh")],
            include_dirs=["cpp"],
            cxx_std=17,
            extra_compile_args=[*FLAGS, *(["-g1", *SANITIZERS] if SANITIZES else ["-O3"])],
            extra_link_args=list(SANITIZERS) if SANITIZES else [],
        ),
    ],
    cmdclass={"build_ext": BuildSanitized if SANITIZES else BuildEngine},
)
