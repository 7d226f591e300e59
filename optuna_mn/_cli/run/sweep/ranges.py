"""A sweep file's distributions, each as the nearest one that Optuna has."""

from __future__ import annotations

import math
from fractions import Fraction

from optuna_mn._cli.run.distributions import Constant, Distribution, Range, Values, exact
from optuna_mn._cli.run.sweep.document import Entry
from optuna_mn._cli.usage import warn

_BOUNDS = ("min", "max")
_PLAIN = {
    "uniform": _BOUNDS,
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "normal": ("mu", "sigma"),
    "log_normal": ("mu", "sigma"),
    "beta": ("a", "b"),
}
_KEYS_OF = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    **_PLAIN,
    **{f"q_{kind}": (*keys, "q") for kind, keys in _PLAIN.items()},
}
KEYS = (*dict.fromkeys(key for keys in _KEYS_OF.values() for key in keys), "distribution")
# A range of this many standard deviations to each side holds 95% of a normal distribution.
_DEVIATIONS = 2
# Beyond it, a float cannot hold every whole number, and Optuna stores parameters as floats.
_LARGEST_WHOLE = 2**53


def read(entry: Entry) -> Distribution:
    """Whatever is searched otherwise than the file says gets a warning."""
    kind = _kind_of(entry)
    for key, each in entry.mapping().items():
        if key not in (*_KEYS_OF[kind], "distribution", "when"):
            takers = [other for other, keys in _KEYS_OF.items() if key in keys]
            raise each.error(
                f"is no key of the distribution {kind}, which takes {', '.join(_KEYS_OF[kind])}. "
                f"Remove it, or name another distribution: {', '.join(takers)}."
            )
    if kind == "constant":
        return Constant((entry.required("value").value(),))
    if kind.startswith("categorical"):
        return _values(entry)
    found = _range(entry, kind.removeprefix("q_"))
    if kind.startswith("q_"):
        found = _rounded(entry, found)
    if found.kind.endswith("int") and max(-found.low, found.high) > _LARGEST_WHOLE:
        raise entry.error("reaches past 2**53, the largest whole number that a study holds.")
    if kind.startswith("q_log") or kind.endswith(("normal", "beta")):
        warn(f"{entry.place} is searched as {found}, since Optuna has no {kind}.")
    elif kind == "log_uniform" and 1 < found.low < math.e:
        warn(
            f"{entry.place} is searched as {found}, since log_uniform takes exponents. If min and "
            "max are the values themselves, write log_uniform_values."
        )
    return found


def _kind_of(entry: Entry) -> str:
    keys = entry.mapping()
    if "distribution" in keys:
        return keys["distribution"].one_of(_KEYS_OF)
    if "value" in keys or "values" in keys:
        return "categorical" if "values" in keys else "constant"
    if not keys.keys() & _BOUNDS:
        raise entry.error("needs values, a value, min and max, or a distribution.")
    are_whole = all(isinstance(entry.required(key).number(), int) for key in _BOUNDS)
    return "int_uniform" if are_whole else "uniform"


def _values(entry: Entry) -> Values:
    values = [each.value() for each in entry.required("values").items()]
    if given := entry.mapping().get("probabilities"):
        shares = [each.number() for each in given.items()]
        if len(shares) != len(values) or min(shares) < 0 or not max(shares):
            raise given.error(f"must hold a share for each of the {len(values)} values.")
        values = [value for value, share in zip(values, shares, strict=True) if share]
    found = Values.of(values)
    if given or len(found.values) < len(values):
        warn(f"{entry.place} is searched as {found}, since Optuna weighs no choices.")
    return found


def _range(entry: Entry, kind: str) -> Range:
    low, high = _spread(entry, kind) if kind.endswith(("normal", "beta")) else _bounds(entry, kind)
    if kind == "int_uniform":
        return Range("int", low, high)
    if "log" not in kind:
        if math.isinf(float(high) - float(low)):
            raise entry.error("is wider than a float can hold. Narrow it.")
        return Range("uniform", float(low), float(high))
    if kind.endswith("values"):
        return Range("loguniform", float(low), float(high))
    if kind.startswith("inv"):
        low, high = -high, -low
    if max(-low, high) > 700:
        raise entry.error(
            f"has the exponent {max(low, high, key=abs):g}, which no float can hold. If min and "
            "max are the values themselves, write log_uniform_values."
        )
    return Range("loguniform", math.exp(low), math.exp(high))


def _bounds(entry: Entry, kind: str) -> tuple[float, float]:
    lower, upper = map(entry.required, _BOUNDS)
    above = 0 if kind.endswith("values") else -math.inf
    read = Entry.whole if kind == "int_uniform" else Entry.number
    low, high = read(lower, above), read(upper, above)
    if low > high:
        raise lower.error(f"is {lower.typed}, which is above max, {upper.typed}. Swap them.")
    return low, high


def _spread(entry: Entry, kind: str) -> tuple[float, float]:
    """The range in which nearly all of the distribution lies."""
    if kind == "beta":
        a, b = (entry.optional(key, 1).number(above=0) for key in "ab")
        mean = a / (a + b)
        deviation = math.sqrt(mean * (1 - mean) / (a + b + 1))
    else:
        mean, deviation = (
            entry.optional("mu", 0).number(),
            entry.optional("sigma", 1).number(above=0),
        )
    # Twelve digits leave out the errors of rounding.
    low, high = (float(f"{mean + side * _DEVIATIONS * deviation:.12g}") for side in (-1.0, 1.0))
    return (max(low, 0), min(high, 1)) if kind == "beta" else (low, high)


def _rounded(entry: Entry, whole: Range) -> Range:
    """The multiples of q to which the range's values round. Optuna has no steps on a log scale."""
    q = exact(entry.optional("q", 1).number(above=0))
    first = math.floor(exact(whole.low) / q + Fraction(1, 2))
    last = max(first, math.ceil(exact(whole.high) / q - Fraction(1, 2)))
    if (first == last and whole.low < whole.high) or last - first > 10**15:
        raise entry.error(
            f"is rounded to multiples of q, {float(q):g}, which must fit between {whole.low:g} and "
            f"{whole.high:g} from 1 to 1e15 times. Give another q."
        )
    if whole.kind == "loguniform" and q == 1:
        return Range("logint", max(first, 1), max(last, 1))
    # A program may need multiples of 8. It seldom needs those of 0.001 as much as a log scale.
    if q.denominator == 1:
        return Range("int", int(first * q), int(last * q), int(q))
    if whole.kind == "loguniform":
        return whole
    return Range("uniform", float(first * q), float(last * q), float(q))
