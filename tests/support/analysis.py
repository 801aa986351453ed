"""Puts an analysis's questions to sites in memory, through the bytes that would travel."""

from fedstride.common.analysis.questions import Answers, Question, from_tally, to_tally
from fedstride.common.scoring.tally import Tally


def ask(asking, sites, heard=None):
    """`sites` maps each name to a function of a question. Each total is added to `heard`."""
    answers = None
    while True:
        try:
            question = Question.model_validate_json(asking.send(answers).model_dump_json())
        except StopIteration as stop:
            return stop.value
        tallies = {name: to_tally(answer(question)) for name, answer in sites.items()}
        [layout] = {tally.layout for tally in tallies.values()}
        total = from_tally(Tally(layout, sum(tally.words for tally in tallies.values())))
        own = [(name, from_tally(tally)) for name, tally in tallies.items()]
        answers = Answers(total, len(sites), own.__iter__)
        if heard is not None:
            heard.append(total)
