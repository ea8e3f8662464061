"""The training prompts and the reward of the `ifeval` recipe. Run this file to write the prompts.

The requests and wordings are model-written, and none is from IFEval's test file. The checkers are lm-eval's.
"""

import argparse
import json
import random
import re
from pathlib import Path

from gspo_trainer.errors import UserError

REQUESTS = (
    "Explain {} to a ten-year-old.",
    "Write a short poem about {}.",
    "What should a beginner know about {}?",
    "Draft a brief email that invites my team to a talk on {}.",
    "Tell a very short story that involves {}.",
    "I need a blurb for a new book on {}.",
    "Why do some people care so much about {}?",
    "Correct a common misunderstanding about {}.",
    "Write the opening of a podcast episode on {}.",
    "My aunt has become interested in {}. Write her an encouraging note.",
    "Sum up the good and bad sides of {} in a few lines.",
    "Could you write a social media post about {}?",
    "Make up a small quiz on {}.",
    "Write a quick advertisement for an evening class on {}.",
    "Write a diary entry by someone who spent the day reading about {}.",
    "Pitch a documentary about {} to a busy producer.",
    "Give me a chorus for a song about {}.",
    "How might {} be different in fifty years? Be brief.",
    "Write a museum label for an exhibit on {}.",
    "Suggest a school project on {}.",
)
# Each topic, with the start of a word that an answer about it will use, and a word that is hard to do without.
TOPICS = {
    "volcanoes": ("volcan", "lava"),
    "sourdough": ("sourdough", "bread"),
    "chess": ("chess", "game"),
    "lighthouses": ("lighthouse", "ships"),
    "composting": ("compost", "waste"),
    "jazz": ("jazz", "music"),
    "penguins": ("penguin", "birds"),
    "marathons": ("marathon", "race"),
    "telescopes": ("telescop", "stars"),
    "knitting": ("knit", "yarn"),
    "glaciers": ("glaci", "ice"),
    "origami": ("origami", "paper"),
    "vaccines": ("vaccin", "disease"),
    "submarines": ("submarin", "underwater"),
    "pottery": ("potter", "clay"),
    "dinosaurs": ("dinosaur", "ancient"),
    "inflation": ("inflation", "prices"),
    "castles": ("castle", "stone"),
    "espresso": ("espresso", "coffee"),
    "robots": ("robot", "machines"),
    "kayaking": ("kayak", "water"),
    "earthquakes": ("earthquake", "ground"),
    "photography": ("photo", "camera"),
    "railways": ("rail", "trains"),
    "meditation": ("meditat", "mind"),
    "passwords": ("password", "security"),
    "octopuses": ("octop", "ocean"),
    "violins": ("violin", "instrument"),
    "camping": ("camp", "nature"),
    "satellites": ("satellite", "space"),
    "chocolate": ("chocolat", "sweet"),
    "elections": ("election", "vote"),
    "deserts": ("desert", "sand"),
    "basketball": ("basketball", "players"),
    "mushrooms": ("mushroom", "fungi"),
    "skyscrapers": ("skyscraper", "buildings"),
    "honeybees": ("honey", "hive"),
    "mortgages": ("mortgage", "loan"),
    "bicycles": ("bicycl", "ride"),
    "pyramids": ("pyramid", "Egypt"),
}
KEYWORDS = "patience", "window", "morning", "surprise", "journey", "pocket", "golden", "secret", "balance", "winter"
COMMON_WORDS = "also", "very", "can", "will", "our", "about", "world", "like"
ENDINGS = "That is all for today.", "Shall I go on?", "Thanks for reading.", "More next time.", "Now it is your turn."
FIRST_WORDS = "today", "however", "imagine", "people", "finally", "sometimes"

# The wordings of each kind of constraint, by lm-eval's id. Left out are `constrained_response`, which one fixed line
# wins, and `response_language`, where the topic could not be recognized.
WORDINGS = {
    "keywords:existence": ("Work in the words {keywords}.", "Your reply has to contain {keywords}."),
    "keywords:frequency": (
        'Use the word "{keyword}" {relation} {frequency} times.',
        "I want to see the word {keyword} {relation} {frequency} times.",
    ),
    "keywords:forbidden_words": ("Avoid the words {forbidden_words}.", "The words {forbidden_words} are not allowed."),
    "keywords:letter_frequency": (
        'Use the letter "{letter}" {let_relation} {let_frequency} times.',
        "The letter {letter} has to occur {let_relation} {let_frequency} times.",
    ),
    "length_constraints:number_words": ("Use {relation} {num_words} words.", "Make it {relation} {num_words} words."),
    "length_constraints:number_sentences": (
        "Write {relation} {num_sentences} sentences.",
        "I need it to be {relation} {num_sentences} sentences long.",
    ),
    "length_constraints:number_paragraphs": (
        "Write exactly {num_paragraphs} short paragraphs, with *** between them.",
        "Split it into {num_paragraphs} brief parts, and put the divider *** between one and the next.",
    ),
    "length_constraints:nth_paragraph_first_word": (
        "Write {num_paragraphs} short paragraphs with a blank line between them, "
        'and begin paragraph {nth_paragraph} with "{first_word}".',
        "I want just {num_paragraphs} brief paragraphs, two line breaks apart. "
        "The first word of paragraph {nth_paragraph} has to be {first_word}.",
    ),
    "detectable_content:number_placeholders": (
        "Leave {num_placeholders} or more placeholders in square brackets, like [city].",
        "Put in at least {num_placeholders} bracketed blanks for me to fill, such as [date].",
    ),
    "detectable_content:postscript": (
        "Finish with a postscript that begins with {postscript_marker}",
        'Below the text, add a line that starts "{postscript_marker}".',
    ),
    "detectable_format:number_bullet_lists": (
        'Give exactly {num_bullets} bullet points, each on a line that starts with "* ".',
        "Lay it out as {num_bullets} markdown bullets, no more and no fewer.",
    ),
    "detectable_format:number_highlighted_sections": (
        "Highlight {num_highlights} or more phrases with asterisks, *like this*.",
        "Put at least {num_highlights} parts in markdown italics.",
    ),
    "detectable_format:multiple_sections": (
        'Write {num_sections} short sections, headed "{section_spliter} 1", "{section_spliter} 2" and so forth.',
        "Divide it in {num_sections}, and open each piece with {section_spliter} and its number.",
    ),
    "detectable_format:json_format": ("Reply with valid JSON and nothing else.", "The whole reply must parse as JSON."),
    "detectable_format:title": (
        "Give it a title between double angle brackets, like <<My Title>>.",
        "Add a title, and wrap the title in << and >>.",
    ),
    "combination:two_responses": (
        "Write two different short versions, with ****** between them.",
        "I would like two brief alternatives. Put six asterisks (******) between the first and the second.",
    ),
    "combination:repeat_prompt": (
        "Begin by copying out the request above exactly, without this line, and then answer it.",
        "Before you answer, repeat the line above unchanged. Put nothing in front of it.",
    ),
    "startend:end_checker": (
        'Close with the words "{end_phrase}" and add nothing after them.',
        'Your very last words must be "{end_phrase}"',
    ),
    "startend:quotation": ("Put the whole reply inside double quotes.", 'Start and end your reply with a " mark.'),
    "change_case:capital_word_frequency": (
        "Write {capital_relation} {capital_frequency} words entirely in capitals.",
        "Have {capital_relation} {capital_frequency} all-caps words in it.",
    ),
    "change_case:english_capital": ("Write in English, in capital letters only.", "Make every letter uppercase."),
    "change_case:english_lowercase": ("Write in English, in lowercase only.", "Do not capitalize a single letter."),
    "punctuation:no_comma": ("Leave out all commas.", "Not one comma may appear."),
}
LAYOUTS = {"number_paragraphs", "nth_paragraph_first_word", "number_bullet_lists", "multiple_sections"}
# A prompt has at most one of each set.
RIVALS = (
    LAYOUTS | {"number_sentences"},
    {"number_words", "number_sentences"},
    {"english_capital", "english_lowercase", "capital_word_frequency"},
    {"english_capital", "english_lowercase", "multiple_sections"},  # headings are matched in their own case
    LAYOUTS | {"number_highlighted_sections"},  # asterisks would mean two things
    {"existence", "frequency", "letter_frequency"},
    {"postscript", "end_checker"},
    {"quotation", "title", "number_bullet_lists", "nth_paragraph_first_word"},  # each wants the opening
)
# These shape the whole reply, and go with few others.
ONLY_WITH = {
    "json_format": {"existence", "forbidden_words"},
    "two_responses": {"existence", "forbidden_words", "title", "no_comma"},
    "repeat_prompt": {"existence", "title"},
}
# Habits that pass these checks on any prompt, if the model always shows them.
HABITS = {
    "detectable_format:title": re.compile(r"<<.+>>").search,
    "detectable_content:postscript": re.compile(r"(?i)\bp\. ?(s\.|p\. ?s)").search,
    "startend:quotation": re.compile(r'(?s)\s*".*"\s*').fullmatch,
    "change_case:english_lowercase": str.islower,
    "change_case:english_capital": str.isupper,
}
LEAST_OWN_WORDS, LEAST_VARIETY, MOST_TOPICS, ECHO_CHARS = 10, 0.3, 4, 40
TEST_INSTRUCTIONS_PER_PROMPT = 834 / 541


def compatible(first: str, second: str) -> bool:
    """Whether one short reply can meet both kinds of constraint."""
    pair = {first.partition(":")[2], second.partition(":")[2]}
    if any(kind in pair and not pair - {kind} <= others for kind, others in ONLY_WITH.items()):
        return False
    return len(pair) == 2 and not any(pair <= rivals for rivals in RIVALS)


def draw_arguments(kind: str, topic: str, draw: random.Random) -> dict:
    """A constraint's `kwargs`, with sizes that fit in 192 tokens."""

    def bound(relation: str, number: str, at_least: range, less_than: range) -> dict:
        chosen, numbers = draw.choice([("at least", at_least), ("less than", less_than)])
        return {relation: chosen, number: draw.choice(numbers)}

    likely_word, parts = TOPICS[topic][1], draw.randint(2, 3)
    return {
        "existence": {"keywords": draw.sample(KEYWORDS, 2)},
        "frequency": {"keyword": draw.choice(KEYWORDS), "relation": "at least", "frequency": draw.randint(2, 4)},
        "forbidden_words": {"forbidden_words": [likely_word, draw.choice(COMMON_WORDS)]},
        "letter_frequency": {"letter": draw.choice("bfkvw")}
        | bound("let_relation", "let_frequency", range(6, 13), range(5, 9)),
        "number_words": bound("relation", "num_words", range(60, 121, 10), range(40, 81, 10)),
        "number_sentences": bound("relation", "num_sentences", range(5, 9), range(3, 6)),
        "number_paragraphs": {"num_paragraphs": parts},
        "nth_paragraph_first_word": {
            "num_paragraphs": parts,
            "nth_paragraph": draw.randint(1, parts),
            "first_word": draw.choice(FIRST_WORDS),
        },
        "number_placeholders": {"num_placeholders": draw.randint(2, 5)},
        "postscript": {"postscript_marker": draw.choice(["P.S.", "P.P.S"])},
        "number_bullet_lists": {"num_bullets": draw.randint(2, 5)},
        "number_highlighted_sections": {"num_highlights": draw.randint(2, 4)},
        "multiple_sections": {"section_spliter": draw.choice(["Section", "Part", "Step"]), "num_sections": parts},
        "end_checker": {"end_phrase": draw.choice(ENDINGS)},
        "capital_word_frequency": bound("capital_relation", "capital_frequency", range(2, 7), range(2, 5)),
    }.get(kind.partition(":")[2], {})


def draw_row(draw: random.Random) -> dict:
    """A request with one to three constraints, in IFEval's layout. The reward also reads its `topic`."""
    topic, wanted = draw.choice(list(TOPICS)), draw.randint(1, 3)
    kinds: list[str] = []
    for kind in draw.sample(list(WORDINGS), len(WORDINGS)):
        if len(kinds) < wanted and all(compatible(kind, other) for other in kinds):
            kinds.append(kind)
    kwargs = {kind: draw_arguments(kind, topic, draw) for kind in kinds}
    rules = {}
    for kind, values in kwargs.items():
        lists = {name: '"' + '" and "'.join(each) + '"' for name, each in values.items() if isinstance(each, list)}
        rules[kind] = draw.choice(WORDINGS[kind]).format(**values | lists)
    repeat = rules.pop("combination:repeat_prompt", None)
    sentences = list(rules.values())
    sentences.insert(draw.choice([0, 0, 0, len(sentences)]), draw.choice(REQUESTS).format(topic))
    prompt = (" " if repeat else draw.choice([" ", " ", "\n"])).join(sentences)
    if repeat:
        kwargs["combination:repeat_prompt"] = {"prompt_to_repeat": prompt}
        prompt += f"\n{repeat}"
    return {"prompt": prompt, "instruction_id_list": kinds, "kwargs": list(kwargs.values()), "topic": topic}


def training_rows(count: int, seed: int) -> list[dict]:
    """That many rows, each with a different prompt."""
    draw, rows = random.Random(seed), {}
    while len(rows) < count:
        row = draw_row(draw)
        rows.setdefault(row["prompt"], {"key": len(rows), **row})
    return list(rows.values())


def credit(completion: str, prompt: str, kinds: list[str], topic: str | None) -> tuple[float, str]:
    """What share of its score a response keeps, and why. The checkers alone reward one fixed line well."""
    words = re.findall(r"[^\W\d_]+", completion.lower())
    if len(set(words) - set(re.findall(r"[^\W\d_]+", prompt.lower()))) < LEAST_OWN_WORDS:
        return 0.0, "too few words of its own"
    if len(set(words)) < LEAST_VARIETY * len(words):
        return 0.0, "repeats itself"
    named = {name for name, (stem, _) in TOPICS.items() if any(word.startswith(stem) for word in words)}
    if topic and (topic not in named or len(named) > MOST_TOPICS):
        return 0.0, "off the topic"
    habits = [kind for kind, shows in HABITS.items() if shows(completion)]
    if prompt[:ECHO_CHARS].lower() in completion.lower():
        habits.append("combination:repeat_prompt")
    unasked = [kind.partition(":")[2] for kind in habits if kind not in kinds]
    return 0.5 ** len(unasked), f"not asked for: {', '.join(unasked)}" if unasked else ""


class Reward:
    """The share of the constraints that a response meets, times its `credit`. The other metrics are lm-eval's alone."""

    def __init__(self) -> None:
        try:
            import langdetect
            import nltk

            nltk.data.find("tokenizers/punkt_tab")  # first, or lm-eval would try to download it on import
            from lm_eval.tasks.ifeval import utils
        except ImportError as error:
            raise UserError(f"The ifeval reward needs lm-eval ({error}). Run: pip install 'lm-eval[ifeval]'") from None
        except LookupError:
            raise UserError(
                "The ifeval reward needs NLTK's punkt_tab. Run: python -m nltk.downloader punkt_tab\n"
                "Or set NLTK_DATA to a folder that has tokenizers/punkt_tab."
            ) from None
        langdetect.DetectorFactory.seed = 0
        self.checkers = utils

    def __call__(
        self, completion: str, prompt: str, instruction_id_list: list[str], kwargs: list[dict], topic: str | None = None
    ) -> dict:
        example = self.checkers.InputExample(0, instruction_id_list, prompt, kwargs)
        state = random.getstate()
        random.seed(0)  # where a test prompt counts a sign such as #, lm-eval counts a random letter
        try:
            followed = self.checkers.test_instruction_following_strict(example, completion).follow_instruction_list
        finally:
            random.setstate(state)
        share, outcome = credit(completion, prompt, instruction_id_list, topic)
        metrics = {
            "score": share * sum(followed) / len(followed),
            "credit": share,
            "prompt_strict": float(all(followed)),
            "followed": sum(followed),
            "instructions": len(followed),
        }
        if not topic:
            # The public metric pools all instructions. Over the whole test file, the mean of this equals it.
            metrics["instruction_strict"] = sum(followed) / TEST_INSTRUCTIONS_PER_PROMPT
        return metrics | ({"outcome": outcome} if outcome else {})


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the training prompts of the ifeval recipe.")
    parser.add_argument("output", type=Path, help="a new JSONL file. The recipe reads ifeval_prompts.jsonl")
    parser.add_argument("--count", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    chosen = parser.parse_args()
    if chosen.count < 1:
        parser.error("--count must be at least 1")
    try:
        with chosen.output.open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in training_rows(chosen.count, chosen.seed))
    except OSError as error:
        parser.error(f"cannot write {chosen.output}: {error.strerror}")
    print(f"Wrote {chosen.count:,} prompts to {chosen.output}")


if __name__ == "__main__":
    main()
