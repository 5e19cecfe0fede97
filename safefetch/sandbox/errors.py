"""The sandbox's own errors. A cell that fails is not one of them: it gives a `Result`."""


class SandboxError(OSError):
    """The sandbox cannot do what was asked, such as run a cell after it was closed."""


class SandboxUnavailable(SandboxError):
    """This machine cannot enforce the sandbox, so nothing ran. The message names the fix."""
