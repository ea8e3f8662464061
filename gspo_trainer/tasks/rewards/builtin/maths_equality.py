"""Decides whether two parsed answers are equal. math-verify compares to six decimal places; we make that relative."""

from typing import Any

import sympy
from math_verify import verify
from sympy.core.evalf import PrecisionExhausted

DECIMAL_PLACES = 6
RELATIVE_TOLERANCE = 5e-6  # the most that rounding to six significant digits changes a number
FEWEST_ROUNDED_DIGITS = 4
WORKING_DIGITS = 30
# SymPy raises these on what has no numerical value.
CANNOT_EVALUATE = (ArithmeticError, AttributeError, NotImplementedError, RecursionError, TypeError, ValueError)


def are_equal(gold: Any, given: Any) -> bool:
    """Tell whether the given expression is the gold one, in any form."""
    accepted = verify(gold, given, float_rounding=DECIMAL_PLACES, timeout_seconds=None)
    try:
        if accepted:
            return not _differ_in_small_numbers(gold, given)
        has_decimals = gold.has(sympy.Float) or given.has(sympy.Float)
        return has_decimals and _are_equal_as_decimals(gold, given)
    except CANNOT_EVALUATE:
        return accepted


def _are_equal_as_decimals(gold: Any, given: Any) -> bool:
    """Compare what math-verify does not round, such as numbers with a power of ten."""
    if _is_small_number(gold) and _is_small_number(given):
        return _are_relatively_close(_exact(gold).doit().evalf(), _exact(given).doit().evalf())
    # In binary, 6.02 x 10^23 is not 602 x 10^21.
    are_exactly_equal = verify(_exact(gold), _exact(given), timeout_seconds=None)
    return are_exactly_equal and not _differ_in_small_numbers(gold, given)


def _is_small_number(expression: Any) -> bool:
    """Tell whether this is a number of which six decimal places hold fewer than six digits."""
    is_number = isinstance(expression, sympy.Expr) and expression.is_number
    return is_number and bool(0 < abs(expression.evalf()) < 0.1)


def _are_relatively_close(first: Any, second: Any) -> bool:
    return bool(abs(first - second) <= RELATIVE_TOLERANCE * max(abs(first), abs(second)))


def _exact(expression: Any) -> Any:
    """Replace each decimal with the fraction that it spells."""
    fractions = {decimal: sympy.Rational(str(decimal)) for decimal in expression.atoms(sympy.Float)}
    return expression.xreplace(fractions)


def _differ_in_small_numbers(gold: Any, given: Any) -> bool:
    """Tell whether two matching parts are close only because both are small."""
    if gold == given:
        return False
    gold_values = _values(gold)
    given_values = _values(given)
    if len(gold_values) != len(given_values):
        return False
    if gold.has(sympy.FiniteSet) or given.has(sympy.FiniteSet):
        gold_values.sort(key=lambda value: value.as_real_imag())
        given_values.sort(key=lambda value: value.as_real_imag())
    return any(map(_is_only_absolutely_close, gold_values, given_values))


def _is_only_absolutely_close(first: Any, second: Any) -> bool:
    if abs(first - second) > 10**-DECIMAL_PLACES:
        return False  # math-verify had another reason, as when 50% is 50
    if _are_relatively_close(first, second):
        return False
    return not (_is_usefully_rounded(first) or _is_usefully_rounded(second))


def _is_usefully_rounded(value: Any) -> bool:
    """Tell whether the value has six decimal places at most, and enough digits in them: 0.003333, for 1/300."""
    millionths = float(abs(value) * 10**DECIMAL_PLACES)
    is_rounded = abs(millionths - round(millionths)) < 1e-9
    return is_rounded and len(str(round(millionths)).strip("0")) >= FEWEST_ROUNDED_DIGITS


def _values(expression: Any) -> list[Any]:
    """Evaluate the finite parts of an answer, in order, with an arbitrary number for each variable."""
    values = []
    for part in _parts(expression):
        variables = sorted(part.free_symbols, key=str)
        arbitrary = {variable: sympy.Rational(137 + 31 * index, 100) for index, variable in enumerate(variables)}
        try:
            value = _exact(part).subs(arbitrary).doit().evalf(WORKING_DIGITS, strict=True)
        except PrecisionExhausted:  # its terms cancel
            value = sympy.S.Zero
        if value.is_finite:
            values.append(value)
    return values


def _parts(expression: Any) -> list[Any]:
    """List the members of a set, tuple or matrix, the ends of an interval, or the values that a relation names."""
    if isinstance(expression, sympy.MatrixBase):
        members = list(expression)
    elif isinstance(expression, sympy.Expr):
        return [expression]
    elif isinstance(expression, sympy.Rel):
        members = [side for side in expression.args if not side.is_Symbol]
    else:
        members = list(expression.args)
    parts = []
    for member in members:
        parts.extend(_parts(member))
    return parts
