"""Sizes that vary, as expressions over named symbols.

A `Dim` is an int, or a `Size` where it varies. A `Size` is a polynomial with integer coefficients
over *atoms*: symbols, which are never negative, and the few functions that shapes need. It is kept
in a normal form, and arithmetic whose result is constant gives an int:

    n = symbol("n")
    (576 * n) // (64 * n)       9
    (n + 2 - 3) // 1 + 1        n
    minimum(n, n + 1)           n

So `==` means "the same for all values of the symbols", and `!=` only "not known to be". An order
such as `n >= 0` is given if it can be proved or refuted. If it cannot, or if a `Size` is used as an
index, that raises `Varies`. Code that was written for fixed sizes therefore works or says so, and
is never silently wrong. Its truth is "may be non-zero".
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

Dim: TypeAlias = "int | Size"
Monomial: TypeAlias = "tuple[Atom, ...]"
_Terms: TypeAlias = "dict[Monomial, int]"

INDEX = "#"
"""Starts the name of a symbol that counts a loop's rounds or threads, and is no size."""

_LONGEST_TEXT = 4000
"""An expression that uses the one before it twice doubles at each step."""
_TYPICAL = 300
_MOST_CASES = 6
"""How deep a proof may go into minima, maxima and quotients."""


class Varies(TypeError):
    """Something needs to know more of a size than its expression tells."""


class SizeError(ValueError):
    """A token's size is not the one that it must have. The text holds only ports and sizes."""


class Atom:
    """A symbol, whose `function` is "", or a function of sizes that is no polynomial."""

    __slots__ = ("function", "operands", "symbols", "text")

    def __init__(self, function: str, operands: tuple[Dim, ...], text: str) -> None:
        if len(text) > _LONGEST_TEXT:
            raise Varies(f"a size's expression is over {_LONGEST_TEXT} characters long")
        self.function, self.operands, self.text = function, operands, text
        self.symbols: frozenset[str] = symbols_in(operands) if function else frozenset([text])

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text


class Size:
    """Made by `symbol` and by arithmetic. `terms` has the leading monomial first."""

    __slots__ = ("_text", "symbols", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self.symbols = frozenset[str]().union(*(a.symbols for atoms in terms for a in atoms))
        self._text = " + ".join(itertools.starmap(_text, self.terms.items())).replace("+ -", "- ")

    @property
    def atom(self) -> Atom | None:
        """The atom, if it is nothing more."""
        (atoms, factor), *others = self.terms.items()
        return atoms[0] if factor == 1 and len(atoms) == 1 and not others else None

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return type(other) is Size and self._text == other._text

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other) if _is_dim(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other) if _is_dim(other) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _quotient(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: int) -> Dim:
        return _quotient(other, self) if _is_dim(other) else NotImplemented

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __abs__(self) -> Dim:
        return maximum(self, -self)

    def __le__(self, other: Dim) -> bool:
        return _decided(self, other)

    def __lt__(self, other: Dim) -> bool:
        return _decided(self + 1, other)

    def __ge__(self, other: Dim) -> bool:
        return _decided(other, self)

    def __gt__(self, other: Dim) -> bool:
        return _decided(other + 1, self)

    def __index__(self) -> int:
        raise Varies(f"expected a fixed size, got {self}")

    def __truediv__(self, other: object) -> NoReturn:
        raise Varies(f"expected a fixed size to divide exactly, got {self}")

    __rtruediv__ = __truediv__


def symbol(name: str) -> Size:
    """Symbols of one name are one symbol. A name holds no space, bracket or operator."""
    return Size({(Atom("", (), name),): 1})


def is_fixed(*dims: Dim) -> bool:
    return Size not in map(type, dims)


def symbols_in(dims: Iterable[Any]) -> frozenset[str]:
    return frozenset[str]().union(*(dim.symbols for dim in dims if type(dim) is Size))


def as_dim(number: Any) -> Dim:
    return number if type(number) is Size else operator.index(number)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def total(dims: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.add, dims, 0)


def typical(dim: Dim) -> int:
    """A likely value, for choices that only decide speed."""
    return _typical(dim) if isinstance(dim, Size) else dim


@functools.lru_cache(1 << 12)
def _typical(size: Size) -> int:
    values = {name: 0 if name.startswith(INDEX) else _TYPICAL for name in size.symbols}
    return int(substitute(size, values)) or 1  # as max(n - m, 0) is, though not always


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", dims)


def broadcast(*dims: Dim) -> Dim:
    """The size that these broadcast to, if they do. One that varies may turn out to be 1."""
    found = dict.fromkeys(each for dim in dims for each in _operands("broadcast", dim) if each != 1)
    if fixed := [dim for dim in found if is_fixed(dim)]:
        return fixed[0]
    if never_one := [dim for dim in found if at_most(2, dim)]:
        return min(never_one, key=str)
    # A mask that was cut to a length takes that length.
    kept = [a for a in found if not any(b != a and b in _operands("min", a) for b in found)]
    return _applied("broadcast", sorted(kept, key=str)) if len(kept) > 1 else (*kept, 1)[0]


def at_most(low: Dim, high: Dim) -> bool:
    """Whether low <= high can be proved."""
    return _is_natural(high - low, _MOST_CASES)


def divided(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """A polynomial quotient, and the rest. That is 0 if the division is always exact."""
    if is_fixed(dividend, divisor):
        return divmod(int(dividend), int(divisor))
    (lead, factor), *_ = _terms(divisor).items()
    quotient: Dim = 0
    left = dividend
    rest: Dim = 0
    while left != 0:
        (atoms, coefficient), *_ = _terms(left).items()
        others = _without(atoms, lead)
        times = abs(coefficient) // abs(factor) * (1 if coefficient * factor > 0 else -1)
        if others is not None and times:
            part = _normal({others: times})
            quotient, left = quotient + part, left - part * divisor
        else:
            part = _normal({atoms: coefficient})
            rest, left = rest + part, left - part
    return quotient, rest


def slice_of(size: Dim, cut: slice) -> tuple[Dim, Dim, int]:
    """The start, length and step of `range(size)[cut]`, whose ends may vary too."""
    step = 1 if cut.step is None else operator.index(cut.step)
    if is_fixed(size, cut.start, cut.stop):
        picked = range(size)[cut]
        return picked.start, len(picked), step
    if least := _lower_bound(size):
        name, bound = least
        up, down = ({name: symbol(name) + sign * bound} for sign in (1, -1))
        first, last = (None if x is None else substitute(x, up) for x in (cut.start, cut.stop))
        start, length, _ = slice_of(substitute(size, up), slice(first, last, step))
        return substitute(start, down), substitute(length, down), step
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def placed(end: Dim | None, default: Dim) -> Dim:
        if end is None:
            return default
        if at_most(0, end):
            return minimum(end, high)
        if at_most(end, -1):
            return maximum(size + end, low)
        is_negative = minimum(maximum(-end, 0), 1)
        return maximum(minimum(end + is_negative * size, high), low)

    start = placed(cut.start, low if step > 0 else high)
    stop = placed(cut.stop, high if step > 0 else low)
    if step < 0:
        span = maximum(start - stop, 0)
    else:  # with no clamp that the one at 0 makes needless, so that slices of slices stay short
        first = cut.start if cut.start is not None and at_most(0, cut.start) else start
        last = size + cut.stop if cut.stop is not None and at_most(cut.stop, -1) else stop
        span = maximum(last - first, 0)
    return start, (span + abs(step) - 1) // abs(step), step


def window_count(size: Dim, span: Dim, step: int) -> Dim:
    """How many windows of a positive `span` fit. Windows of windows nest no deeper than one."""
    if isinstance(size, Size) and is_fixed(span):
        padding = size.terms.get((), 0)
        if padding < span and 0 in (alternatives := _operands("max", size - padding)):
            size = maximum(*(each for each in alternatives if each != 0)) + padding
    return maximum((size - span) // step + 1, 0)


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """With all its symbols given as ints, this is its value."""
    if not isinstance(dim, Size) or dim.symbols.isdisjoint(values):
        return dim

    def replaced(atom: Atom) -> Dim:
        if not atom.function:
            return values.get(atom.text, _normal({(atom,): 1}))
        return _FUNCTIONS[atom.function](*(substitute(each, values) for each in atom.operands))

    return total(factor * product(map(replaced, atoms)) for atoms, factor in dim.terms.items())


def uncapped(dim: Dim) -> Dim:
    """As it would be if no minimum took its constant, where that is over 1."""

    def replaced(atom: Atom) -> Dim:
        if not atom.function:
            return _normal({(atom,): 1})
        is_min = atom.function == "min"
        kept = (n for n in atom.operands if not (is_min and is_fixed(n) and n > 1))
        return _FUNCTIONS[atom.function](*map(uncapped, kept))

    return total(factor * product(map(replaced, atoms)) for atoms, factor in _terms(dim).items())


def evaluator(names: Sequence[str], dims: Sequence[Dim]) -> Callable[[Sequence[int]], list[int]]:
    """From the values of the named symbols to those of `dims`. What they share is done once."""
    places: dict[Atom | Dim, int] = {Atom("", (), name): n for n, name in enumerate(names)}
    program: list[tuple[Callable[..., int] | None, Any]] = []

    def place(part: Atom | Dim) -> int:
        if isinstance(part, Size) and part.atom is not None:
            part = part.atom
        if part not in places:
            if not isinstance(part, Atom):
                terms = [(f, list(map(place, atoms))) for atoms, f in _terms(part).items()]
                program.append((None, terms))
            elif part.function:
                program.append((_ON_INTEGERS[part.function], list(map(place, part.operands))))
            else:
                raise Varies(f"nothing gives the size {part.text}")
            places[part] = len(names) + len(program) - 1
        return places[part]

    wanted = list(map(place, dims))

    def evaluate(given: Sequence[int]) -> list[int]:
        values = list(given)
        for function, operands in program:
            if function is not None:
                values.append(function(*[values[n] for n in operands]))
                continue
            result = 0
            for term, factors in operands:
                for n in factors:
                    term *= values[n]
                result += term
            values.append(result)
        return [values[n] for n in wanted]

    return evaluate


def evaluator_of_groups(
    names: Sequence[str], groups: Sequence[Sequence[Dim]]
) -> Callable[[Sequence[int]], list[tuple[int, ...]]]:
    """The same, for a list of shapes. Many are equal, as those of a model's layers are."""
    distinct = {group: place for place, group in enumerate(dict.fromkeys(map(tuple, groups)))}
    evaluate = evaluator(names, [dim for group in distinct for dim in group])
    ends = itertools.pairwise([0, *itertools.accumulate(map(len, distinct))])
    spans, places = list(itertools.starmap(slice, ends)), [distinct[tuple(g)] for g in groups]

    def evaluate_groups(given: Sequence[int]) -> list[tuple[int, ...]]:
        values = list(map(tuple(evaluate(given)).__getitem__, spans))
        return list(map(values.__getitem__, places))

    return evaluate_groups


def to_json(dim: Dim) -> Any:
    """An int, or a list of terms. Each is a factor, and then its atoms: names, or calls."""
    if not isinstance(dim, Size):
        return dim
    return [
        [
            factor,
            *([a.function, *map(to_json, a.operands)] if a.function else a.text for a in atoms),
        ]
        for atoms, factor in dim.terms.items()
    ]


def from_json(data: Any) -> Dim:
    def atom(each: Any) -> Dim:
        if isinstance(each, str):
            return symbol(each)
        return _FUNCTIONS[each[0]](*map(from_json, each[1:]))

    if not isinstance(data, list):
        return operator.index(data)
    return total(operator.index(factor) * product(map(atom, atoms)) for factor, *atoms in data)


def _lower_bound(size: Dim) -> tuple[str, int] | None:
    """An axis is never negative, so one of 2 * n - 1 says that n is at least 1."""
    if not isinstance(size, Size) or size.terms.get((), 0) >= 0 or len(size.terms) != 2:
        return None
    (atoms, factor), (_, constant) = size.terms.items()
    is_linear = len(atoms) == 1 and not atoms[0].function and factor > 0
    return (atoms[0].text, -(constant // factor)) if is_linear else None


def _is_dim(other: object) -> bool:
    return isinstance(other, Size | int | np.integer)


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Size) else {(): int(dim)} if dim else {}


def _normal(terms: _Terms) -> Dim:
    terms = {atoms: factor for atoms, factor in terms.items() if factor}
    return Size(terms) if any(terms) else terms.get((), 0)


def _text(atoms: Monomial, factor: int) -> str:
    names = "*".join(atom.text for atom in atoms)
    return str(factor) if not atoms else {1: "", -1: "-"}.get(factor, f"{factor}*") + names


@functools.lru_cache(1 << 14)
def _sum(left: Size, right: Dim) -> Dim:
    terms = dict(left.terms)
    for atoms, factor in _terms(right).items():
        terms[atoms] = terms.get(atoms, 0) + factor
    return _normal(terms)


@functools.lru_cache(1 << 14)
def _product(left: Size, right: Dim) -> Dim:
    terms: _Terms = {}
    for (first, a), (second, b) in itertools.product(left.terms.items(), _terms(right).items()):
        atoms = tuple(sorted(first + second))
        terms[atoms] = terms.get(atoms, 0) + a * b
    return _normal(terms)


def _without(atoms: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(atoms)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _quotient(dividend: Dim, divisor: Dim) -> Dim:
    """Rounded down. A divisor that varies must not be negative, and where it is 0 so is this."""
    if is_fixed(dividend, divisor):
        return _floor_divide(int(dividend), int(divisor))
    if isinstance(divisor, Size):
        exact, rest = divided(dividend, divisor)
        return exact if rest == 0 else _applied("floordiv", [dividend, divisor])
    if divisor < 0:
        return _quotient(-dividend, -divisor)
    parts = {atoms: divmod(factor, int(divisor)) for atoms, factor in _terms(dividend).items()}
    # A term that does not divide stays whole, so that what is never negative is seen not to be.
    whole = _normal({a: times for a, (times, rest) in parts.items() if not (a and rest)})
    remainder = dividend - whole * divisor
    if not isinstance(remainder, Size):
        return whole
    constant = remainder.terms.get((), 0)
    varying = remainder - constant
    common = math.gcd(divisor, *_terms(varying).values())
    varying, constant, divisor = divided(varying, common)[0], constant // common, divisor // common
    match _operands("floordiv", varying):
        case [inner, int(first)]:
            return whole + _quotient(inner + constant * first, first * divisor)
    return whole + _applied("floordiv", [varying + constant, divisor])


def _floor_divide(dividend: int, divisor: int) -> int:
    return dividend // divisor if divisor else 0


def _applied(function: str, operands: Sequence[Dim]) -> Size:
    text = f"{function}({', '.join(map(str, operands))})"
    return Size({(Atom(function, tuple(operands), text),): 1})


def _operands(function: str, dim: Dim) -> tuple[Dim, ...]:
    """Those of `dim` if it is just that function, or else `dim` itself."""
    atom = dim.atom if isinstance(dim, Size) else None
    return atom.operands if atom is not None and atom.function == function else (dim,)


def _extreme(function: str, dims: Sequence[Dim]) -> Dim:
    if is_fixed(*dims):
        return _ON_INTEGERS[function](*map(int, dims))
    kept: list[Dim] = []

    def beats(a: Dim, b: Dim) -> bool:
        return at_most(a, b) if function == "min" else at_most(b, a)

    for dim in dims:
        if all(beats(dim, other) for other in dims):
            return dim
    for dim in (each for given in dims for each in _alternatives(function, given)):
        if not any(beats(other, dim) for other in kept):
            kept = [other for other in kept if not beats(dim, other)] + [dim]
    return kept[0] if len(kept) == 1 else _applied(function, sorted(kept, key=str))


def _alternatives(function: str, dim: Dim) -> list[Dim]:
    """Sizes of which `dim` is the "min" or the "max", as n - min(n, 1) is of 0 and n - 1."""
    for atoms, factor in _terms(dim).items():
        wanted = function if factor > 0 else {"min": "max", "max": "min"}[function]
        if len(atoms) == 1 and atoms[0].function == wanted:
            rest = dim - _normal({atoms: factor})
            return [rest + factor * each for each in atoms[0].operands]
    return [dim]


def _decided(low: Dim, high: Dim) -> bool:
    if at_most(low, high):
        return True
    if at_most(high + 1, low):
        return False
    raise Varies(f"whether {low} <= {high} depends on the tokens")


def _is_natural_atom(atom: Atom) -> bool:
    if atom.function == "max":
        return any(at_most(0, each) for each in atom.operands)
    return atom.function == "broadcast" or all(at_most(0, each) for each in atom.operands)


@functools.lru_cache(1 << 14)
def _is_natural(dim: Dim, depth: int) -> bool:
    """Whether it is provably not negative. A function is replaced by bounds on it, case by case."""
    if not isinstance(dim, Size):
        return dim >= 0
    if all(f > 0 and all(map(_is_natural_atom, atoms)) for atoms, f in dim.terms.items()):
        return True
    if not depth:
        return False
    hopes: list[Dim] = []
    for atoms, factor in dim.terms.items():
        for atom in atoms:
            others = _without(atoms, (atom,)) or ()
            if not atom.function or not all(map(_is_natural_atom, others)):
                continue
            rest, scale = dim - _normal({atoms: factor}), _normal({others: factor})
            cases = [rest + scale * each for each in atom.operands]
            if atom.function == "floordiv":
                dividend, divisor = atom.operands
                if is_fixed(divisor):
                    hopes.append(rest * divisor + scale * (dividend - (divisor - 1) * (factor > 0)))
            elif atom.function != "broadcast" and (atom.function == "max") == (factor > 0):
                hopes += cases
            else:
                return all(_is_natural(case, depth - 1) for case in cases)
    return any(_is_natural(hope, depth - 1) for hope in hopes)


def _broadcast_integers(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": _quotient,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}
_ON_INTEGERS: dict[str, Callable[..., int]] = {
    "floordiv": _floor_divide,
    "min": lambda *sizes: min(sizes),
    "max": lambda *sizes: max(sizes),
    "broadcast": _broadcast_integers,
}
