"""Checks, before any weights load, that a teacher reads the policy's token ids as the policy does."""

import re

from gspo_trainer.config.schema import Config
from gspo_trainer.errors import UserError, Warn
from gspo_trainer.model.source import ModelSource

UNUSED = re.compile(r"[<\[].*(reserved|unused|placeholder|extra_\d|pad_?\d).*[>\]]", re.IGNORECASE)
# Tokenizers with one vocabulary may still merge or split in other ways.
SAMPLES = ["It's 1234567, isn't it?", "def about(x):\n\n    return  x.Value  # naïve 漢字"]
IMAGE_SIZE = 333, 200


def teacher_source(config: Config, student: ModelSource, warn: Warn) -> ModelSource:
    """The teacher's config and tokenizer. Tokens that only it has, and those that are kept in reserve, may differ."""
    try:
        teacher = ModelSource(config.teacher_settings(student.sees))
    except UserError as error:
        raise UserError(f"The teacher: {str(error).replace('model.name', 'teacher.name')}") from None
    refusal = f"teacher.name={teacher.name} does not have the tokenizer of {student.name}:"
    theirs = {number: token for token, number in teacher.tokenizer.get_vocab().items()}
    for token, number in sorted(student.tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        if theirs.get(number) != token and not UNUSED.fullmatch(token):
            other = repr(theirs[number]) if number in theirs else "nothing"
            raise UserError(f"{refusal} token {number} is {token!r} to the policy, and {other} to the teacher.")
    for text in SAMPLES:
        ours, its = (source.tokenizer.tokenize(text) for source in (student, teacher))
        if ours != its:
            raise UserError(f"{refusal} the policy splits {text!r} into {ours}, and the teacher into {its}.")
    if student.images and teacher.images and student.sees:
        ours, its = (images.expansion(IMAGE_SIZE) for images in (student.images, teacher.images))
        if ours != its:
            raise UserError(f"{refusal} it lays an image out otherwise, in {its.tokens} tokens against {ours.tokens}.")
    if teacher.stop_ids.isdisjoint(student.stop_ids):
        warn(f"{teacher.name} ends its turns with other tokens than the policy, so it may teach that never to stop.")
    return teacher
