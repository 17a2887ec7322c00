"""Puts a run's tables into the page of figures, each between two comments that name it."""

from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"


def replace_section(page: Path, name: str, text: str) -> None:
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text("utf-8").partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"{page} has no {opening} with a {closing} after it")
    page.write_text(f"{before}{opening}\n{text}\n\n{closing}{after}", "utf-8")
