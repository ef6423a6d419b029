"""Reads a choice from a server's text, and the choices' scores from its logprobs."""

import math
from typing import NamedTuple

from mmbatch.pipeline.server.replies import Step

MARKS = " \t\r\n*\"'`"  # that models put around an answer
MOST_UNCLEAR = 0.05  # of the probability; with more, scores would mislead


class Scores(NamedTuple):
    probabilities: list[float]  # for each choice; they sum to 1
    spelled: set[int]  # the choices that were seen whole, and not only begun

    @property
    def best(self) -> int:
        return self.probabilities.index(max(self.probabilities))


class ChoiceReader:
    """Case is ignored, unless two choices differ in nothing else."""

    def __init__(self, choices: list[str]) -> None:
        self._keeps_case = len({choice.casefold() for choice in choices}) < len(choices)
        self._marks = "".join(set(MARKS) - {choice[0] for choice in choices})
        self._spellings = [self._plain(choice) for choice in choices]

    def named_by(self, text: str) -> int | None:
        """The choice that is the whole answer, apart from marks and a full stop."""
        plain = self._plain(text).rstrip()
        for spelling in (plain, plain.rstrip(MARKS + ".!。")):
            if spelling in self._spellings:
                return self._spellings.index(spelling)
        return None

    def scores(self, steps: list[Step]) -> Scores | None:
        """Follows the generated tokens while they spell a choice, and counts each turn off them.

        A server does not say what would follow a token that it didn't generate. So one that begins
        only one choice counts for it in full, and one that begins several is unclear.
        """
        masses = [0.0] * len(self._spellings)
        spelled = set()
        unclear = 0.0
        text = ""
        weight = 1.0  # the probability of `text`
        for step in steps:
            if not step.top_logprobs:
                return None
            onward = 0.0
            left = 1.0  # of tokens that go on with no choice
            for token, probability in _alternatives(step).items():
                whole, begun = self._matches(text + token)
                if whole is None and not begun:
                    continue
                if whole is not None and not begun and self._matches(text)[0] == whole:
                    continue  # a token with no text, such as the end
                left -= probability
                if token == step.token and begun:
                    onward = probability
                elif whole is not None:
                    masses[whole] += weight * probability
                    spelled.add(whole)
                elif len(begun) == 1:
                    masses[begun[0]] += weight * probability
                elif self._plain(text + token):
                    unclear += weight * probability
            whole, _ = self._matches(text)
            if whole is not None:  # as `cat` is, where ` food` does not follow
                masses[whole] += weight * max(left, 0.0)
                spelled.add(whole)
            text += step.token
            weight *= onward
            if not weight:
                break
        whole, _ = self._matches(text)
        if whole is not None and weight:
            masses[whole] += weight
            spelled.add(whole)
        total = sum(masses)
        if not total or unclear > MOST_UNCLEAR * total:
            return None
        return Scores([mass / total for mass in masses], spelled)

    def _plain(self, text: str) -> str:
        text = text.lstrip(self._marks)
        return text if self._keeps_case else text.casefold()

    def _matches(self, text: str) -> tuple[int | None, list[int]]:
        """The choice that `text` spells, and the longer ones that it begins."""
        plain = self._plain(text)
        whole = None
        begun = []
        for number, spelling in enumerate(self._spellings):
            if spelling == plain:
                whole = number
            elif spelling.startswith(plain):
                begun.append(number)
        return whole, begun


def _alternatives(step: Step) -> dict[str, float]:
    """The probability of each text. Two tokens may show as the same."""
    tokens = list(step.top_logprobs or [])
    if all(token.token != step.token for token in tokens):
        tokens.append(step)
    probabilities: dict[str, float] = {}
    for token in tokens:
        if token.logprob is not None:
            probability = math.exp(min(token.logprob, 0.0))
            probabilities[token.token] = probabilities.get(token.token, 0.0) + probability
    return probabilities
