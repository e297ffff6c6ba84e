"""How the tools refuse a request, and how they quote what went wrong."""


class Refusal(ValueError):
    """A request that cannot be served. Its text is for the user."""


def quoted(text: str) -> str:
    """Text from the input, fit for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
