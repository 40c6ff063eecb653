"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """Control characters spelt out, so that no terminal or viewer obeys them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
