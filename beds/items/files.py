"""Reading users' text files, within a size limit."""

from __future__ import annotations

from pathlib import Path

from kvsplice.interventions.errors import KvspliceError


def read_text(path: Path, max_bytes: int, encoding: str = "utf-8") -> str:
    """The file's text, without a byte-order mark. The encoding is never guessed."""
    try:
        if path.stat().st_size > max_bytes:
            raise KvspliceError(f"{path} is larger than the limit of {max_bytes // 10**6} MB.")
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except OSError as error:
        raise KvspliceError(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise KvspliceError(f"Unknown text encoding {encoding!r}: use a name such as cp1252 or utf-16.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise KvspliceError(
            f'{path} is not {encoding.upper()} text. Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8"), '
            "or name its encoding with --encoding, such as cp1252 or utf-16."
        )
    return text
