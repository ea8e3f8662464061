"""The scheduler and the block manager, with no model: a table stands for the cache and notes what each place holds."""

import random
from collections import Counter

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gspo_trainer.engines.base import BaseEngine, Budget, generate
from gspo_trainer.engines.native.scheduler import SCRATCH, BlockManager, Prefill, Scheduler
from gspo_trainer.types import ModelInput, Request, SamplingParams

STOP = 0


class Paper(BaseEngine):
    """Does what the scheduler says. A place holds all the tokens up to its own, as a real key depends on them."""

    def __init__(self, size, limit, rows=64, prefill_tokens=1000, burst=1):
        super().__init__()
        self.budget = Budget(rows, 0, prefill_tokens, burst, size)
        self.scheduler = Scheduler(BlockManager(size, limit), self.budget)
        self.places, self.computed, self.batches = {}, 0, []

    def enqueue(self, group):
        self.scheduler.enqueue(group)

    def withdraw(self, seq):
        self.scheduler.withdraw(seq)

    def step(self):
        work = self.scheduler.next_work()
        if work is None:
            return None
        self.check_the_books()
        rows = self.prefill(work) if isinstance(work, Prefill) else self.decode(work)
        self.scheduler.settle()
        return [row.seq for row in rows]

    def place(self, row, position):
        block, offset = divmod(position, self.budget.block_size)
        return row.table[block], offset

    def write(self, row, tokens, start):
        for position in range(start, len(tokens)):
            self.places[self.place(row, position)] = tokens[: position + 1]
            self.computed += 1

    def next_token(self, row, tokens, uniform):
        for position in range(len(tokens)):
            assert self.places[self.place(row, position)] == tokens[: position + 1]
        return int(uniform * 8)

    def prefill(self, work):
        for first, *_ in work.cohorts:
            self.write(first, first.seq.tokens, first.cached)
        for source, target in work.copies:
            for offset in range(self.budget.block_size):
                self.places[target, offset] = self.places.get((source, offset))
        rows = [row for cohort in work.cohorts for row in cohort]
        for row in rows:
            row.seq.accept([self.next_token(row, row.seq.tokens, *row.seq.uniforms(1))], [0.0])
        return rows

    def decode(self, work):
        self.batches.append([row.seq.number for row in work.rows])
        for row in work.rows:
            tokens = row.seq.tokens
            assert row.cached == len(tokens) - 1
            for uniform in row.seq.uniforms(work.steps):
                self.write(row, tokens, len(tokens) - 1)
                tokens.append(self.next_token(row, tokens, uniform))
            row.seq.accept(tokens[-work.steps :], [0.0] * work.steps)
        return work.rows

    def check_the_books(self):
        blocks, running = self.scheduler.blocks, self.scheduler.running
        holders = Counter(block for row in self.scheduler.rows.values() for block in row.table)
        assert blocks.spare == blocks.limit - len(holders) and SCRATCH not in holders
        assert blocks.spare >= 0 or set(holders) == set(running[0].table)
        assert 0 < len(running) <= self.budget.rows
        assert len({row.seq.sampling.temperature for row in running}) == 1


papers = st.builds(
    Paper, st.integers(1, 6), st.integers(-1, 60), st.integers(1, 12), st.integers(1, 40), st.integers(1, 5)
)
prompts = st.lists(st.integers(1, 2), min_size=1, max_size=14)  # few tokens, so that openings are shared
jobs = st.lists(st.tuples(prompts, st.integers(1, 5), st.integers(1, 25), st.sampled_from([1, 1, 0])), max_size=7)


@settings(derandomize=True, deadline=None, max_examples=300, database=None, phases=[Phase.generate])
@given(papers, jobs, st.integers(0, 999))
def test_whatever_comes_each_row_reads_its_own_tokens_every_turn_ends_and_no_block_is_lost(paper, jobs, seed):
    chance, in_turn, resting = random.Random(seed), set(), set()
    while jobs or in_turn or resting:
        if jobs and chance.random() < 0.3:
            prompt, size, limit, temperature = jobs.pop()
            seeds = [chance.randrange(999) for _ in range(size)]
            in_turn.update(
                paper.submit(Request(ModelInput(prompt), seeds), SamplingParams(limit, temperature, frozenset({STOP})))
            )
        if resting and chance.random() < 0.3:
            number, reply = resting.pop(), [9] * chance.randrange(5)
            if len(reply) < paper.seqs[number].room:
                paper.extend(number, reply)
                in_turn.add(number)
            else:
                paper.release(number)
        if in_turn and chance.random() < 0.03:
            paper.release(in_turn.pop())
        finished = paper.poll()
        assert (finished is None) == (not in_turn)
        in_turn -= set(finished or ())
        resting |= set(finished or ())
    blocks = paper.scheduler.blocks
    assert blocks.spare == blocks.limit and not blocks.find([1] * 20) and not blocks.find([2] * 20)


def test_a_group_holds_its_prompt_once_and_prompts_hold_their_opening_once():
    paper, opening = Paper(size=4, limit=100), [1] * 16
    asked = [Request(ModelInput([*opening, own, own, own, own, 7]), [0, 1, 2]) for own in (2, 3)]
    generate(paper, asked, SamplingParams(3, 1, frozenset()))
    assert paper.computed == 16 + 2 * 5 + 6 * 2
    assert paper.scheduler.blocks.highest == 4 + 2 * 1 + 6 * 1


def test_when_blocks_run_out_the_youngest_rows_wait_and_then_sample_the_same():
    asked, sampling = [Request(ModelInput([1, 2]), [seed]) for seed in range(4)], SamplingParams(30, 1, frozenset())
    tight = Paper(size=4, limit=16)
    assert generate(tight, asked, sampling) == generate(Paper(size=4, limit=100), asked, sampling)
    assert list(dict.fromkeys(map(tuple, tight.batches))) == [(0, 1, 2, 3), (0, 1, 2), (0, 1), (2, 3), (3,)]
