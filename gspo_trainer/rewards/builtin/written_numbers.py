"""Reads the numbers that a text ends with, and their units, exactly and without a LaTeX parser."""

import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from gspo_trainer.rewards.builtin import answers, notation

WRITTEN_NUMBER = re.compile(
    r"(?:(?<![\w)}])(?P<minus>-)(?:\\?\$)?)?"  # after a digit or a bracket, a minus is a subtraction
    r"(?:(?:(?P<whole>\d++) ?)?\\[dt]?frac\{(?P<top>-?\d++)\}\{(?P<bottom>[1-9]\d*+)\}"
    r"|(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.)])\.\d++)"
    r"(?:/(?P<divisor>[1-9]\d*+)(?![.,]\d)"
    r"|(?:[eE]| ?(?:\\times|\\cdot|[x*\u00d7]) {0,2}10\^[{(]?)(?P<exponent>[+-]?\d{1,3})(?!\d))?)"
)
DIGIT = re.compile(r"\d")
NO_VALUE = re.compile(r"_\{?\d+|(?:(?<=\d m)|(?<=[ck]m)|(?<=[a-z]\}))\^\{?[23]")  # x_1, and the 2 of cm^2
BOXED_NUMBER = re.compile(r"(?<=\\)boxed\{-?\d[\d.,]{0,100}\}")
HASHED_NUMBER = re.compile(r"#### -?\d[\d.,]{0,100}")
PLAIN_NUMBER = re.compile(r"-?[0-9]{1,100}(?:\.[0-9]{1,100})?")
# With one of these before or after it, a number is only a part of the value: 3\sqrt{2}, x < 2, 2\pi, 4:30, "except 2".
FUNCTION = r"(?:sqrt|log|ln|exp|(?:arc)?(?:sin|cos|tan|cot)|pi)(?![a-zA-Z])"
COMMAND = rf"\\(?:{FUNCTION}|(?:[dt]?frac|binom|pm|[lgn]eq?|[lg]t|times|cdot|div|infty|overline|theta|p?mod)(?![a-z]))"
OPERATOR = r" ?(?:[-+*/\u00d7\u00f7]|[<>]=?) ?"
PART_BEFORE = re.compile(
    rf"(?:(?:{COMMAND}|\b{FUNCTION}|\^|\}}\{{|[\u2264\u2265])[ ,({{\[]*|\d:|\d\\\\ ?|\d ?x "
    rf"|(?:[\d)}}]|\\pi|(?<![\w<'/])[a-z]){OPERATOR}\(?|\b(?:except|not|than|at least|at most) )\Z"
)
PART_AFTER = re.compile(
    rf"[ ,)]*{COMMAND}| ?\*? ?{FUNCTION}|\)?\^(?!\{{?\\circ)|\((?![a-z]{{3}})|:\d| or (?:more|less|fewer)"
    rf"|{OPERATOR}(?:[a-z]\b(?! [a-z]|>)|\\pi)"
    r"|(?:[a-fijknp-rt-z]|[a-cx-z]{2,3}(?<!cc))\b"  # variables, and not units
)
ORDERED_PAIR = re.compile(r"[(\[] ?-?\d[\d./]{0,100},")
NOT_PLAIN = re.compile(r"\d!|\\(?!text|math[rb]|[mf]?box|[dt]?frac|times|cdot|circ|left|right|q?quad|approx)[a-zA-Z]")
LONGEST_NUMBER = 4000  # characters; a longer one is slow to convert

# Each unit's symbol, and then its other names. A word that is not here, such as "apples", is never compared.
METRIC = (
    "m meter metre,g gram gm,s second sec,L l liter litre,N newton,J joule,W watt,V volt,A amp ampere,Pa pascal,"
    "Hz hertz,mol mole,B byte,cal calorie,eV,Wh,ohm Omega"
)
OTHER = (
    "in inch inches,ft foot feet,yd yard,mi mile,lb pound,oz ounce,ton tonne,gal gallon,quart,pint,cup,acre,hectare,"
    "h hr hour,min minute,day,week,month,year yr,dollar usd,cent,euro,percent %,K kelvin,C celsius,F fahrenheit,"
    "deg degree,rad radian,atm,psi,thousand,million,billion,trillion"
)
PREFIXES = dict(zip("GMkdcm\u03bcn", ["giga", "mega", "kilo", "deci", "centi", "milli", "micro", "nano"], strict=True))
SYMBOLS = {name: unit.split()[0] for unit in f"{METRIC},{OTHER}".split(",") for name in unit.split()} | {
    prefix + name: letter + unit.split()[0]
    for letter, word in PREFIXES.items()
    for prefix in (letter, word)
    for unit in METRIC.split(",")
    for name in unit.split()
}
POWERS_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
POWERS_AFTER = {"squared": 2, "cubed": 3, "inverse": -1}
RESPELLINGS = {  # in this order, they leave a unit as plain words
    r"\b\d*[a-z] ?[+-] ?\d+[a-z]\b|\bin (?=\w)": ".",  # algebra, and "5 in total"
    r"(illion|thousand)\b": r"\1.",
    r"\\\$(\d[\d,.]*+)(?! ?[a-z\\])": r"\1 dollar",
    r"\^\{?\\circ|\u00b0": " deg ",
    r"(?<=[a-z}])(?:\^\{?-|\u207b)[1\u00b9]?": " inverse^",
    r"(?<=[a-z}^])(?:\^\{?2|(?<=inverse\^)2|\u00b2)": " squared",
    r"(?<=[a-z}^])(?:\^\{?3|(?<=inverse\^)3|\u00b3)": " cubed",
    r"\\(?:text\w*|math\w+|mbox|pi|cdot(?! ?\d))|\\[ ,;!)\]]|[$~]|\*\*": " ",
    r"\bdeg(?:rees?)?[ {}]*(?=(?:C|F|(?i:celsius|fahrenheit))\b)": "",
    r"(?<![a-z])mph\b": "mi per h",
    r"(?<![a-z])(?:kph|kmh)\b": "km per h",
    r"/(?= ?[a-z{])|\ban(?= hour)": " per ",
}
AFTER_WORDS = re.compile(r"[^\w {}\\%^]|\d")
DIGIT_BUT_NO_POWER = re.compile(r"(?<![\^{-])\d")
LONGEST_TEXT = 1500  # characters


def has_gold_number(gold: str) -> bool:
    """Tell whether the gold answer is or ends in a plain number. The usual kinds are not read in full, to save time."""
    if "box" in gold:
        is_usual = gold.count("box") == 1 and BOXED_NUMBER.match(gold, gold.rfind("box"))
    else:
        is_usual = PLAIN_NUMBER.fullmatch(gold) or HASHED_NUMBER.fullmatch(gold, max(gold.rfind("####"), 0))
    return bool(is_usual or _gold_numbers(gold))


def is_only_a_part(value: str, text: str) -> bool:
    """Tell whether the text has this number, but never as a value of its own."""
    places = [number for number in _find_numbers(text) if abs(_as_fraction(number)) == abs(Fraction(value))]
    return bool(places) and all(_whole_value(number) is None for number in places)


def gives_gold_numbers(given: str, gold: str) -> bool:
    """Tell whether the text ends with the gold number, or with all of them if the gold lists several."""
    needed = _gold_numbers(gold)
    if len(needed) <= 1:
        return needed == [_final_number(given)]
    if ORDERED_PAIR.search(gold):
        return needed in _listed_numbers(given)
    return set(needed) in map(set, _listed_numbers(given))


def units_differ(given: str, gold: str) -> bool:
    """Tell whether both texts put a known unit after their answer, and not the same one. Nothing is converted."""
    needed = _units_by_number(gold)
    if not any(needed.values()):
        return False
    found = _units_by_number(given)
    pairs = [(needed[number], found[number]) for number in needed.keys() & found.keys()]
    if found and not pairs:  # one value in two forms
        pairs = [([*needed.values()][-1], [*found.values()][-1])]
    # "12 degrees" may be on either scale of temperature.
    return any(a and b and a != b and {*a, *b} not in ({"deg", "C"}, {"deg", "F"}) for a, b in pairs)


@lru_cache(maxsize=4096)
def _gold_numbers(gold: str) -> list[Fraction | None]:
    values = _gold_values(gold)
    if any(NOT_PLAIN.search(value.rpartition("=")[2]) for value in values):
        return []
    numbers = _numbers_of(values)
    if len(set(numbers)) > 1:
        return [] if None in numbers else numbers
    number = _final_number(gold)
    return [] if number is None else [number]


def _final_number(text: str) -> Fraction | None:
    """Read the last number of the last box, or the one after ####, or else the last of the text."""
    text = notation.in_latex_notation(text)
    boxes = answers.filled_boxes(text)
    if boxes:
        text = notation.leading_value(boxes[-1].content) or boxes[-1].content
    elif (line := answers.after_last_hashes(text)) and DIGIT.search(line):
        text = notation.leading_value(line) or line
    numbers = _find_numbers(text)
    return _whole_value(numbers[-1]) if numbers else None


def _listed_numbers(text: str) -> list[list[Fraction | None]]:
    """List each way in which the text may be read as giving several numbers."""
    text = notation.in_latex_notation(text)
    boxes = answers.filled_boxes(text)
    if not boxes:
        return [_numbers_of(values) for values in notation.stated_lists(answers.after_last_hashes(text) or text)]
    lists = [[boxes[-1].content], *answers.boxed_lists(text)]
    return [_numbers_of(_values_in(contents)) for contents in lists]


def _gold_values(gold: str) -> list[str]:
    gold = notation.in_latex_notation(gold)
    if answers.find_boxes(gold):
        return _values_in(answers.distinct_contents(answers.filled_boxes(gold)))
    return notation.gold_list(answers.after_last_hashes(gold) or gold)


def _values_in(texts: list[str]) -> list[str]:
    return [value for text in texts for value in notation.closing_list(text)]


def _numbers_of(values: list[str]) -> list[Fraction | None]:
    """Read the last number of each value, or every number of one such as 3,8 or (3, 8)."""
    numbers: list[Fraction | None] = []
    for value in values:
        matches = _find_numbers(value)
        is_list = "," in WRITTEN_NUMBER.sub("", value).replace("\\,", "")
        if not is_list:
            matches = matches[-1:]
        numbers.extend(map(_whole_value, matches))
    return numbers


def _whole_value(number: re.Match[str]) -> Fraction | None:
    text, start = number.string, number.start()
    if PART_BEFORE.search(text, max(start - 20, 0), start) or PART_AFTER.match(text, number.end()):
        return None
    return _as_fraction(number)


def _find_numbers(text: str) -> list[re.Match[str]]:
    """Find the written numbers, but no subscript or power of a unit."""
    matches = WRITTEN_NUMBER.finditer(NO_VALUE.sub("", text))
    return [match for match in matches if len(match[0]) <= LONGEST_NUMBER]


def _as_fraction(number: re.Match[str]) -> Fraction:
    """Give a written number's exact value."""
    if number["top"]:
        value = int(number["whole"] or 0) + Fraction(int(number["top"]), int(number["bottom"]))
    else:
        value = Fraction(Decimal(number["digits"].replace(",", "")))
        value /= int(number["divisor"] or 1)
        value *= Fraction(10) ** int(number["exponent"] or 0)
    return -value if number["minus"] else value


def _units_by_number(text: str) -> dict[Fraction, dict[str, int]]:
    if boxes := answers.filled_boxes(text):
        following = text[boxes[-1].end :][:80]  # it may hold the unit, but no number of the answer
        text = f"{boxes[-1].content} {DIGIT_BUT_NO_POWER.sub('x', following)}"
    text = (answers.after_last_hashes(text) or text)[-LONGEST_TEXT:]
    for pattern, replacement in RESPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    numbers = _find_numbers(notation.in_latex_notation(text))
    return {_as_fraction(number): _unit(number.string[number.end() :]) for number in numbers}


def _unit(text: str) -> dict[str, int]:
    """Read the unit that a text begins with, as the power of each symbol."""
    powers: dict[str, int] = {}
    sign = power = 1
    for word in re.findall(r"\w+|%", AFTER_WORDS.split(text, maxsplit=1)[0]):
        symbol = SYMBOLS.get(word) or (len(word) > 1 and SYMBOLS.get(word.lower().removesuffix("s")))
        if symbol:
            powers[symbol], power = sign * power, 1
        elif word in POWERS_BEFORE:
            power = POWERS_BEFORE[word]
        elif powers and word in POWERS_AFTER:
            powers[[*powers][-1]] *= POWERS_AFTER[word]
        elif powers and word == "per":
            sign = -1
        else:
            break
    return powers
