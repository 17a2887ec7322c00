"""Fetching the parts of LibriSpeech that a corpus lacks, when the user asks for it."""

import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from tarfile import TarError
from urllib.request import urlopen

from lhotse.recipes.librispeech import LIBRISPEECH, MINI_LIBRISPEECH, download_librispeech

from asrloss._files import atomic_write, locked

PARTS = (*LIBRISPEECH, *MINI_LIBRISPEECH)
# Hidden, so that a half-made split is never taken for one. It lets a download be continued.
SCRATCH = ".download"
TIMEOUT = 60


def download_split(corpus: Path, name: str, url: str) -> None:
    def download(scratch: Path) -> None:
        # Never into the corpus itself: lhotse deletes a folder that it did not unpack.
        unpacked = download_librispeech(scratch, [name], base_url=url)
        (unpacked / name).rename(corpus / name)
        for notice in unpacked.glob("*.TXT"):  # The licence, and the lists of speakers.
            if not os.path.lexists(corpus / notice.name):
                notice.rename(corpus / notice.name)
        shutil.rmtree(unpacked)
        (scratch / f"{name}.tar.gz").unlink(missing_ok=True)

    if name in PARTS:
        _download_once(corpus / name, url, download)
    elif not os.path.lexists(corpus / name):
        raise ValueError(f"data.download cannot fetch '{name}', only {', '.join(PARTS)}")


def download_lexicon(path: Path, url: str) -> None:
    def download(_: Path) -> None:
        # Not through lhotse, which would take a dropped connection for the file's end.
        with urlopen(f"{url}/11/librispeech-lexicon.txt", timeout=TIMEOUT) as response:
            contents = response.read()
        with atomic_write(path) as file:
            file.write(contents)

    _download_once(path, url, download)


def _download_once(path: Path, url: str, download: Callable[[Path], None]) -> None:
    """Unless `path` exists, call `download` with a scratch folder, in one process at a time."""
    if os.path.lexists(path):
        return
    scratch = path.parent / SCRATCH / path.name
    with locked(scratch.with_name("lock")):
        scratch.mkdir(exist_ok=True)
        try:
            if not path.exists():  # Another process may have held the lock to fetch it.
                download(scratch)
        except (OSError, EOFError, HTTPException, TarError, zlib.error) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise ValueError(
                f"downloading {path.name} from {url} failed ({cause}).\n"
                f"The same command goes on from there; remove {scratch} to start afresh."
            ) from None
        with suppress(OSError):  # What else it holds is not this download's.
            scratch.rmdir()
