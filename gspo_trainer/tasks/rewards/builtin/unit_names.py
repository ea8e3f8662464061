"""Tells whether two answers give their number in different units. Nothing is converted."""

import re
from fractions import Fraction

from gspo_trainer.tasks.rewards.builtin.answer_marks import after_last_hashes, filled_boxes
from gspo_trainer.tasks.rewards.builtin.notation import in_latex_notation
from gspo_trainer.tasks.rewards.builtin.written_numbers import as_fraction, find_numbers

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


def units_differ(given: str, gold: str) -> bool:
    """Tell whether both texts put a known unit after their answer, and not the same one."""
    needed = _units_by_number(gold)
    if not any(needed.values()):
        return False
    found = _units_by_number(given)
    pairs = [(needed[number], found[number]) for number in needed.keys() & found.keys()]
    if found and not pairs:  # one value in two forms
        pairs = [([*needed.values()][-1], [*found.values()][-1])]
    # "12 degrees" may be on either scale of temperature.
    return any(a and b and a != b and {*a, *b} not in ({"deg", "C"}, {"deg", "F"}) for a, b in pairs)


def _units_by_number(text: str) -> dict[Fraction, dict[str, int]]:
    if boxes := filled_boxes(text):
        following = text[boxes[-1].end :][:80]  # it may hold the unit, but no number of the answer
        text = f"{boxes[-1].content} {DIGIT_BUT_NO_POWER.sub('x', following)}"
    text = (after_last_hashes(text) or text)[-LONGEST_TEXT:]
    for pattern, replacement in RESPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    numbers = find_numbers(in_latex_notation(text))
    return {as_fraction(number): _unit(number.string[number.end() :]) for number in numbers}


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
