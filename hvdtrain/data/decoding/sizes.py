"""The size of a model's input: one number for a square, or its height and its width."""

Size = int | tuple[int, int]


def sides(size: Size) -> tuple[int, int]:
    """Returns the height and the width."""
    return (size, size) if isinstance(size, int) else size


def short_side(size: Size) -> int:
    return min(sides(size))


def size_of(height: int, width: int) -> Size:
    return height if height == width else (height, width)


def scaled(size: Size, short: int | None) -> Size:
    """Returns the size of the same shape that has this short side, or for None the size itself."""
    if short is None:
        return size
    height, width = (round(side * short / short_side(size)) for side in sides(size))
    return size_of(height, width)


def shown(size: Size) -> str:
    """Writes a size as --image-size takes it."""
    return str(size) if isinstance(size, int) else "{}x{}".format(*size)
