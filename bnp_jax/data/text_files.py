"""Read a UTF-8 text file, plain or compressed."""

import bz2
import gzip
import lzma
import os
import zlib
from collections.abc import Callable
from typing import IO

Path = str | os.PathLike[str]

_CODECS: dict[str, tuple[str, Callable[..., IO[str]]]] = {
    ".gz": ("gzip", gzip.open),
    ".bz2": ("bzip2", bz2.open),
    ".xz": ("xz", lzma.open),
}


def read_text(path: Path) -> str:
    """Return the text of a plain, .gz, .bz2 or .xz file, ending in exactly one newline."""
    codec_name, open_file = _CODECS.get(os.path.splitext(path)[1].lower(), ("text", open))
    with open_file(path, "rt", encoding="utf-8-sig") as file:
        try:
            text = file.read().rstrip()
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise ValueError(
                f"{path}, line {line}: not UTF-8 text; save it as UTF-8, plain or as .gz, .bz2 or .xz"
            ) from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path}: not a complete {codec_name} file ({error})") from error
    if not text:
        raise ValueError(f"{path}: no data, the file is empty")
    return text + "\n"
