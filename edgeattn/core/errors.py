"""The error that edgeattn raises for anything a user can mend."""


class EdgeAttnError(Exception):
    """Its message names the cause and the remedy; the CLI prints it without a traceback."""

    python_hint = ""
    """How a Python caller writes the options that the message names."""

    @property
    def message(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.message}\n{self.python_hint}" if self.python_hint else self.message
