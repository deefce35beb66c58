"""Every failure is an `Error`. Each sort has the gRPC status code that it travels as."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of all that sensorloop raises."""

    code = 2  # UNKNOWN


class InvalidError(Error, ValueError):
    """An argument, a payload or a file is not what it has to be."""

    code = 3  # INVALID_ARGUMENT


class WaitError(Error, TimeoutError):
    """A wait ran out: no sample came, or a subscriber made no progress."""

    code = 4  # DEADLINE_EXCEEDED


class NotFoundError(Error):
    """There is no such file, channel or job."""

    code = 5  # NOT_FOUND


class ConflictError(Error):
    """The channel, file, port or name is taken."""

    code = 6  # ALREADY_EXISTS


class WrongKeyError(Error):
    """A recording is encrypted, and there is no key or another one."""

    code = 7  # PERMISSION_DENIED


class LimitError(Error):
    """A stated limit would be passed."""

    code = 8  # RESOURCE_EXHAUSTED


class CodecError(Error):
    """A codec, or the hardware that was demanded for it, cannot do its work."""

    code = 9  # FAILED_PRECONDITION


class DecodeError(CodecError):
    """A payload cannot be turned into the right array."""


class StorageError(Error):
    """The operating system could not read or write a file."""

    code = 10  # ABORTED


class UnavailableError(Error):
    """The bus or a service does not answer."""

    code = 14  # UNAVAILABLE


class TlsError(UnavailableError):
    """Something answers, and the two sides do not agree on TLS. A service that dies looks alike."""


class DamagedError(Error):
    """Stored bytes are not the ones that were written."""

    code = 15  # DATA_LOSS

    def __init__(self, message: str, start: int = 0, end: int = 0) -> None:
        """`start` and `end` are the bytes of the file that are concerned, where that is known."""
        super().__init__(message)
        self.start, self.end = start, end


class AccessError(Error):
    """A service asks for a token, and was given none or another one."""

    code = 16  # UNAUTHENTICATED


def error_for(code: int, message: str) -> Error:
    """The error that a gRPC status stands for."""
    return next((kind for kind in Error.__subclasses__() if kind.code == code), Error)(message)


@contextmanager
def file_errors(path: object) -> Iterator[None]:
    """Turns the operating system's errors into ours, naming `path`."""
    try:
        yield
    except Error:
        raise
    except FileNotFoundError as error:
        raise NotFoundError(f"{path}: no such file or folder") from error
    except FileExistsError as error:
        raise ConflictError(f"{path} exists already") from error
    except OSError as error:
        raise StorageError(f"{path}: {error.strerror or error}") from error
    except ValueError as error:
        if "embedded null" not in str(error):
            raise
        raise InvalidError(f"{path}: a file's name cannot hold a NUL") from None
