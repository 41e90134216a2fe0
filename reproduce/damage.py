"""Files that cannot be used, reported with their name and the remedy."""

import pickle
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DECODING_ERRORS = (
    EOFError,
    KeyError,  # JSON with other fields
    OSError,
    RuntimeError,  # torch.load
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    tarfile.TarError,
    zlib.error,
)


class DataError(Exception):
    """A file is missing or damaged. The message names it, and says what to do."""


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[None]:
    """Reports a failure to decode `path` as damage."""
    try:
        yield
    except PermissionError:  # The file may be sound, and the message names it.
        raise
    except DECODING_ERRORS as error:
        raise DataError(f"{path} is damaged: {error}. Delete it, and {remedy}.") from None
