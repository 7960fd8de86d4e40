"""Errors whose message is written for the user, and is shown without a traceback."""


class StarloomError(Exception):
    """The base of them all."""


class SpecError(StarloomError, ValueError):
    """A spec, or an argument that stands in for part of one, is wrong."""


class DataError(StarloomError):
    """The samples cannot be trained on or scored."""


class BrokenError(StarloomError):
    """A partition is too unlike recent ones to be trained on."""


class TooLargeError(StarloomError):
    """A request is past a stated limit."""


class DivergedError(StarloomError):
    """The loss or a gradient is no longer a finite number, or the workers no longer agree."""


class DamagedError(StarloomError):
    """A stored object is missing, or is not what its manifest describes."""


class CommandError(StarloomError):
    """A user's command failed on a worker."""


class StoppedError(StarloomError):
    """The workers were asked to leave, and have saved their place."""


class NotFoundError(StarloomError):
    """There is no such job, model, space or object."""


class ForbiddenError(StarloomError):
    """The user's role does not allow this."""


class ConflictError(StarloomError):
    """The request contradicts what is already recorded."""


class UnavailableError(StarloomError):
    """A server, a store or another worker did not answer. Trying again may help."""


def status_of(error: StarloomError) -> int:
    """In HTTP."""
    return {ForbiddenError: 403, NotFoundError: 404, ConflictError: 409, UnavailableError: 503}.get(
        type(error), 422
    )
