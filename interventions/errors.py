"""The errors that users are meant to read."""

from importlib.metadata import version
from traceback import walk_tb

_BUILT_FOR_ONE_TORCH = ("torchvision", "torchaudio", "torchcodec")


class KvspliceError(Exception):
    """Bad input or an unusable model, server or folder. The message names the cause."""


class JobTooLarge(KvspliceError):
    """A job ran out of memory or time; a smaller one may succeed."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def refuse_broken_companion(error: BaseException | None) -> None:
    """Raise an error that names the cause, if `error` came from importing a package built for another torch."""
    while error:
        for frame, _ in walk_tb(error.__traceback__):
            if (package := frame.f_globals.get("__name__", "").partition(".")[0]) in _BUILT_FOR_ONE_TORCH:
                raise KvspliceError(
                    f"transformers imports {package}, which fails beside torch {version('torch')} "
                    f"({first_line(error)}). Install the {package} that matches it, or run "
                    f"`pip uninstall {package}`: kvsplice does not need it."
                ) from None
        error = error.__cause__ or error.__context__
