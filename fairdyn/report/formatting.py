"""Numbers as text, and escaping that keeps users' names literal in CSV, Markdown and LaTeX."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Protocol

import polars as pl

_SIGNIFICANT_DIGITS = 3
_MAX_DECIMALS = 6
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    # A bracket or an asterisk that follows a row's `\\` would be parsed as its argument.
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


class IntervalLike(Protocol):
    """An estimate with its interval. None stands for undefined."""

    @property
    def value(self) -> float | None: ...

    @property
    def low(self) -> float | None: ...

    @property
    def high(self) -> float | None: ...


def format_number(value: float | None) -> str:
    """Return `value` to three significant digits, or an empty string for None."""
    return "" if value is None else _format_fixed(value, _count_decimals([value]))


def format_p_value(p_value: float | None) -> str:
    """Return `p_value` to two significant digits, or an empty string for None."""
    return "" if p_value is None else f"{p_value:.2g}"


def format_interval(estimate: IntervalLike, percent: bool = False) -> str:
    """Return `value (low to high)`, with the same number of decimals in all three."""
    value, limits = format_interval_parts(estimate, percent)
    return f"{value} ({limits})" if limits else value


def format_interval_parts(estimate: IntervalLike, percent: bool = False) -> tuple[str, str]:
    """Return the value and its limits as separate strings. The limits are empty where the value is undefined."""
    if estimate.value is None:
        return "undefined", ""
    numbers = [number for number in (estimate.value, estimate.low, estimate.high) if number is not None]
    if percent:
        texts = [f"{number:z.0%}" for number in numbers]
    else:
        decimals = _count_decimals(numbers)
        texts = [_format_fixed(number, decimals) for number in numbers]
    return texts[0], f"{texts[1]} to {texts[2]}" if len(texts) == 3 else "no interval"


def _count_decimals(numbers: Sequence[float]) -> int:
    magnitude = max((abs(number) for number in numbers if math.isfinite(number)), default=0.0)
    if magnitude == 0:
        return 0
    return min(_MAX_DECIMALS, max(0, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(magnitude))))


def _format_fixed(number: float, decimals: int) -> str:
    return f"{number:.3g}" if abs(number) >= 1e9 else f"{number:z,.{decimals}f}"


def format_range(values: Sequence[float | None]) -> str:
    """Return `smallest to largest` of the defined `values`, or one number if they round to the same."""
    numbers = sorted(value for value in values if value is not None)
    if not numbers:
        return "undefined"
    decimals = _count_decimals(numbers)
    return " to ".join(dict.fromkeys(_format_fixed(number, decimals) for number in (numbers[0], numbers[-1])))


def name_metric(metric: str, group: str) -> str:
    """Return `metric [group]`, or `metric` for the group `all`."""
    return metric if group == "all" else f"{metric} [{group}]"


def format_count(count: int, noun: str) -> str:
    """Return `1 seed` or `3 seeds`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_parameter_count(parameter_count: int) -> str:
    """Return `70M` or `6.9B`."""
    for suffix, scale in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if parameter_count >= scale:
            return f"{parameter_count / scale:.3g}{suffix}"
    return str(parameter_count)


def find_shared_prefix(names: Iterable[str]) -> str:
    """Return the directory-like prefix, such as `EleutherAI/`, if several names all have the same one."""
    prefixes = [name[: name.rfind("/") + 1] for name in names]
    return prefixes[0] if len(prefixes) > 1 and len(set(prefixes)) == 1 else ""


def join_words(words: Sequence[str]) -> str:
    """Return `a`, `a and b`, or `a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def capitalize_first(text: str) -> str:
    """Upper-case the first character and, unlike `str.capitalize`, leave the others as they are."""
    return text[:1].upper() + text[1:]


def format_csv(frame: pl.DataFrame) -> str:
    """Return CSV in which no string cell can be evaluated as a formula by a spreadsheet."""
    return frame.with_columns(pl.col(pl.String).str.replace(r"^([=+\-@\t\r])", "'$1")).write_csv()


def escape_markdown(text: str) -> str:
    """Return `text` on one line, escaped so that no markup, link or table cell can start in it."""
    return re.sub(r"([\\`*\[\]<>|&~]|(?<!\w)_|^#)", r"\\\1", " ".join(text.split()))


def escape_latex(text: str) -> str:
    """Return `text` on one line, escaped for LaTeX's text mode."""
    return " ".join(text.split()).translate(_LATEX_ESCAPES)
