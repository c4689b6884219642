"""The one exception of our own. Bad arguments raise ValueError or TypeError."""


class BackendUnavailableError(RuntimeError):
    """A backend cannot run on this machine. The message gives the reason and the remedy."""
