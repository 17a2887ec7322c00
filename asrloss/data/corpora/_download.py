"""Fetching the parts of LibriSpeech that a corpus lacks, when the user asks for it."""

import http.client
import os
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from lhotse.recipes.librispeech import LIBRISPEECH, MINI_LIBRISPEECH, download_librispeech

from asrloss._files import atomic_write, locked

PARTS = (*LIBRISPEECH, *MINI_LIBRISPEECH)
# Hidden, so that a half-made split is never taken for one. It lets a download be continued.
SCRATCH = ".download"
TIMEOUT = 60


def download_split(corpus: Path, name: str, url: str) -> None:
    if os.path.lexists(corpus / name):
        return
    if name not in PARTS:
        raise ValueError(f"data.download cannot fetch '{name}', only {', '.join(PARTS)}")
    with _scratch(corpus, name, url) as scratch:
        if not (corpus / name).exists():  # Another process may have held the lock to fetch it.
            # Never into the corpus itself: lhotse deletes a folder that it did not unpack.
            unpacked = download_librispeech(scratch, [name], base_url=url)
            (unpacked / name).rename(corpus / name)
            for notice in unpacked.glob("*.TXT"):  # The licence, and the lists of speakers.
                if not os.path.lexists(corpus / notice.name):
                    notice.rename(corpus / notice.name)
            shutil.rmtree(unpacked)
            (scratch / f"{name}.tar.gz").unlink(missing_ok=True)


def download_lexicon(path: Path, url: str) -> None:
    if os.path.lexists(path):
        return
    with _scratch(path.parent, path.name, url):
        if not path.exists():
            # Not through lhotse, which would take a dropped connection for the file's end.
            with urlopen(f"{url}/11/librispeech-lexicon.txt", timeout=TIMEOUT) as response:
                contents = response.read()
            with atomic_write(path) as file:
                file.write(contents)


@contextmanager
def _scratch(corpus: Path, name: str, url: str) -> Iterator[Path]:
    scratch = corpus / SCRATCH / name
    with locked(corpus / SCRATCH / "lock"):
        scratch.mkdir(exist_ok=True)
        try:
            yield scratch
        except (
            OSError,
            EOFError,
            http.client.HTTPException,
            tarfile.TarError,
            zlib.error,
        ) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise ValueError(
                f"downloading {name} from {url} failed ({cause}).\n"
                f"The same command goes on from there; remove {scratch} to start afresh."
            ) from None
        with suppress(OSError):  # What else it holds is not this download's.
            scratch.rmdir()
