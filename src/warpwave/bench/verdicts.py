"""Whether the cases of a report meet a target."""

from collections.abc import Callable, Sequence


def judge(
    every: Sequence[float | None], combine: Callable[[Sequence[float]], float], bound: float, *, most: bool = False
) -> list[str]:
    """The verdict, the target, the figure and the count of cases, as cells. None is a case that was not measured.

    The figure must reach `bound`, or with `most` stay within it. A target is met only if every case was measured.
    """
    values = [value for value in every if value is not None]
    figure = combine(values) if values else None
    missed = figure is not None and (figure > bound if most else figure < bound)
    verdict = "missed" if missed else "met" if values and len(values) == len(every) else "incomplete"
    return [verdict, f"{bound:.3f}", "-" if figure is None else f"{figure:.3f}", f"{len(values)} of {len(every)}"]


def quotient(above: float | None, below: float | None) -> float | None:
    """None unless both were measured."""
    return None if above is None or below is None else above / below
