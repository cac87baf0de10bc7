"""The errors that users are meant to read."""


class KvspliceError(Exception):
    """Bad input or an unusable model, server or folder. The message names the cause."""


class JobTooLarge(KvspliceError):
    """A job ran out of memory or time; a smaller one may succeed."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
