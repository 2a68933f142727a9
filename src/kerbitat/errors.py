"""Refusals. Each message names the cause and the next step."""


class KerbitatError(Exception):
    """Base of every refusal."""


class InputError(KerbitatError):
    """A file or an argument that cannot be used."""


class UnknownGpuError(KerbitatError):
    """A GPU that is not in the catalogue, or a recording that does not say which GPU made it."""


class CaptureError(KerbitatError):
    """A step that could not be run, timed or recorded."""

    traceback = ""  # where the user's code failed, as Python would show it without kerbitat
    full_traceback = ""  # with kerbitat's own frames too


class ReplayError(CaptureError):
    """A dry run replayed a pass that the script needed in full. It has to be run again with none replayed."""


class NotDistributedError(CaptureError):
    """Code that was started as a rank of a job has set up no process group."""

    failure: CaptureError | None = None  # which may have kept it from doing so


class LayoutError(KerbitatError):
    """A training job that cannot be split as asked."""
