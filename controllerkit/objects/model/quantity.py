"""Kubernetes quantities: compared by value, written as they were given."""

import decimal
import functools
import re
from decimal import Decimal
from typing import TypeAlias

CONTAINER_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_NUMBER = r"([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+))"
_SYNTAX = re.compile(_NUMBER + r"(?:([KMGTPE]i)|[eE]([+-]?[0-9]{1,10})|([numkMGTPE]))?")
_LOOSE_EXPONENT = re.compile(f"{_NUMBER}[eE]{_NUMBER}")
_LARGEST_EXPONENT = Decimal(999_999)
_POWERS_OF_TEN = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY = ("Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_LARGEST_BINARY = Decimal(2**63 - 1)
_NANO = Decimal("1e-9")
# A bounded precision keeps `1e999999999 + 1` cheap; the server's own arithmetic has 19 digits.
_MATH = decimal.Context(
    prec=200, rounding=decimal.ROUND_UP, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN
)
_ROUGH_MATH = decimal.Context(prec=20)

_Amount: TypeAlias = "Quantity | str | int | float | Decimal"


def _parse(text: str) -> Decimal:
    found = _SYNTAX.fullmatch(text)
    if found is None:
        raise ValueError(
            f'{text!r} is not a quantity: write a number with an optional suffix, such as "500m", '
            '"1.5Gi" or "2e3"'
        )
    digits, binary, exponent, suffix = found.groups()
    value = Decimal(digits)
    if binary:
        value = _MATH.multiply(value, 1024 ** (_BINARY.index(binary) + 1))
        value = min(value.copy_abs(), _LARGEST_BINARY).copy_sign(value)
    elif exponent or suffix:
        value = value.scaleb(int(exponent) if exponent else _POWERS_OF_TEN[suffix], _MATH)
    if int(value.as_tuple().exponent) < -9 and value.adjusted() < 100:
        value = value.quantize(_NANO, context=_MATH)
    return value


@functools.total_ordering
class Quantity:
    """An amount such as `500m` or `1.5Gi`. Immutable; `str()` gives the text that it was given.

    Quantities compare, add and subtract by value, with each other, with numbers and with text:
    `Quantity("0.5") == "500m"`. The hash is the number's. As on the server, anything finer than
    `1n` rounds away from zero.
    """

    __slots__ = ("_text", "_value")

    def __init__(self, amount: _Amount) -> None:
        if isinstance(amount, bool) or not isinstance(amount, _AMOUNTS):
            raise TypeError(f"a quantity is text or a number, not {type(amount).__name__}")
        self._text = str(amount).strip()
        self._value = _parse(self._text)

    @property
    def value(self) -> Decimal:
        """The exact amount, in whole units."""
        return self._value

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Quantity({self._text!r})"

    def __hash__(self) -> int:
        return hash(self._value)

    def __eq__(self, other: object) -> bool:
        try:
            return self._value == _value_of(other)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return NotImplemented

    def __lt__(self, other: _Amount) -> bool:
        return self._value < _value_of(other)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __float__(self) -> float:
        return float(self._value)

    def __int__(self) -> int:
        """Whole units, rounded away from zero as Kubernetes does."""
        return int(self._value.to_integral_value(decimal.ROUND_UP))

    def __add__(self, other: _Amount) -> "Quantity":
        return self._result(_MATH.add(self._value, _value_of(other)))

    __radd__ = __add__

    def __sub__(self, other: _Amount) -> "Quantity":
        return self._result(_MATH.subtract(self._value, _value_of(other)))

    def __rsub__(self, other: _Amount) -> "Quantity":
        return self._result(_MATH.subtract(_value_of(other), self._value))

    def __mul__(self, factor: int | float | Decimal) -> "Quantity":
        return self._result(_MATH.multiply(self._value, _value_of(factor)))

    __rmul__ = __mul__

    def __neg__(self) -> "Quantity":
        return self * -1

    def _result(self, value: Decimal) -> "Quantity":
        """Format a result with the largest suffix that leaves a whole number."""
        value = _parse(str(value))
        if not value or value.adjusted() > 20:
            return Quantity(value or 0)
        if self._text.endswith("i") and value.copy_abs() <= _LARGEST_BINARY:
            for power in range(len(_BINARY), 0, -1):
                if not _MATH.remainder(value, 1024**power):
                    return Quantity(f"{int(value) // 1024**power}{_BINARY[power - 1]}")
        nanos = int(value.scaleb(9, _MATH))
        for suffix in ("n", "u", "m", "", "k", "M", "G", "T", "P", "E"):
            if nanos % 1000 or suffix == "E":
                break
            nanos //= 1000
        return Quantity(f"{nanos}{suffix}")


_AMOUNTS = (Quantity, str, int, float, Decimal)


def is_container_resource(name: str) -> bool:
    """Whether a container's `requests` and `limits` may have this key."""
    return name in CONTAINER_RESOURCES or "/" in name or name.startswith("hugepages-")


def stored_quantity(amount: _Amount) -> Quantity:
    """Read a quantity from an object.

    The pattern that controller-gen puts in CRDs also lets through `1e1.5`, and an exponent of any
    length. Such a quantity keeps its text, and gets the nearest value.
    """
    try:
        return Quantity(amount)
    except ValueError:
        if (found := _LOOSE_EXPONENT.fullmatch(str(amount))) is None:
            raise
    exponent = max(-_LARGEST_EXPONENT, min(Decimal(found[2]), _LARGEST_EXPONENT))
    quantity = Quantity(_MATH.multiply(Decimal(found[1]), _ROUGH_MATH.power(10, exponent)))
    quantity._text = found[0]
    return quantity


def _value_of(amount: _Amount) -> Decimal:
    return (amount if isinstance(amount, Quantity) else Quantity(amount)).value
