"""The exception for errors that a user can fix."""


class UserError(Exception):
    """One sentence that names the file or option, its value and the fix. The command prints it with no traceback."""
