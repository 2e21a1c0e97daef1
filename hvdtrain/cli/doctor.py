"""The `hvdtrain doctor` command, which checks this machine's installation and prints a remedy for each problem."""

from collections.abc import Sequence

from hvdtrain.cli.parsing import Parser
from hvdtrain.system.terminal import say_lines

_TEXT_COLUMN = 24


def main(words: Sequence[str]) -> int:
    Parser("doctor", "Exits with 1 if there is a problem; warnings do not count.").parse(words)
    from hvdtrain.install.doctor import examine

    problems = 0
    for finding in examine():
        text = f"{finding.level:9}{finding.subject:15}{finding.text}"
        if finding.remedy:
            text += f"\n{'':{_TEXT_COLUMN}}remedy: {finding.remedy}"
        say_lines(text.splitlines(), indent=_TEXT_COLUMN)
        problems += finding.level == "problem"
    return 1 if problems else 0
