"""Decides whether two parsed answers are equal. math-verify compares to six decimal places; we make that relative."""

from typing import Any

import sympy
from math_verify import verify
from sympy.core.evalf import PrecisionExhausted

from gspo_trainer.rewards.builtin.maths_parsing import Quantity

DECIMAL_PLACES = 6
RELATIVE_TOLERANCE = 5e-6  # the most that rounding to six significant digits changes a number
FEWEST_ROUNDED_DIGITS = 4
WORKING_DIGITS = 30
ATTACHED_UNITS = ("m", "m**2", "m**3", "g")
# SymPy raises these on what has no numerical value.
CANNOT_EVALUATE = (ArithmeticError, AttributeError, NotImplementedError, RecursionError, TypeError, ValueError)


def are_equal(gold: Any, given: Any) -> bool:
    """Tell whether the given expression is the gold one, in any form."""
    if isinstance(gold, Quantity) and isinstance(given, Quantity):
        return gold.kind == given.kind and not set(gold.meanings).isdisjoint(given.meanings)
    if isinstance(gold, Quantity):
        return any(are_equal(value, given) for value in gold.plain_values)
    if isinstance(given, Quantity):
        return any(are_equal(gold, value) for value in given.plain_values)
    if isinstance(gold, sympy.Expr) and gold.is_number:
        given = _without_attached_unit(given)
    # Where the answer is 5, whoever writes 500% has not found a percentage of 5.
    if _is_hundredfold_percentage(gold, given) or _is_hundredfold_percentage(given, gold):
        return False
    return _are_equal_expressions(gold, _with_variables_of(gold, given))


def _with_variables_of(gold: Any, given: Any) -> Any:
    """Use the gold answer's variables. The parser makes the i of 2i real, and that of 2 i another variable."""
    if not isinstance(gold, sympy.Expr) or not isinstance(given, sympy.Expr):
        return given
    by_name = {str(variable): variable for variable in gold.free_symbols}
    strangers = given.free_symbols - gold.free_symbols
    replacements = {variable: by_name[str(variable)] for variable in strangers if str(variable) in by_name}
    try:
        return given.xreplace(replacements)
    except CANNOT_EVALUATE:
        return given


def _without_attached_unit(given: Any) -> Any:
    """Take 12m to mean 12 metres. Only a gold answer with no variable shows that it is no product."""
    if not isinstance(given, sympy.Mul) or len(given.args) != 2:
        return given
    number, unit = given.args
    return number if number.is_Number and str(unit) in ATTACHED_UNITS else given


def _is_hundredfold_percentage(whole: Any, other: Any) -> bool:
    """Tell whether a whole number above 1 faces a percentage that is a hundred times that number."""
    is_percentage = isinstance(other, sympy.Mul) and other.has(sympy.UnevaluatedExpr)
    if not is_percentage or not isinstance(whole, sympy.Integer) or whole <= 1:
        return False
    return bool((other.args[0] - 100 * whole).is_zero)


def _are_equal_expressions(gold: Any, given: Any) -> bool:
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
    return [part for member in members for part in _parts(member)]
