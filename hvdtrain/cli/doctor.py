"""The `hvdtrain doctor` command, which checks this machine's installation and prints a remedy for each problem."""

from collections.abc import Sequence

from hvdtrain.cli.parsing import Parser
from hvdtrain.system.terminal import say


def main(words: Sequence[str]) -> int:
    Parser("doctor", "Exits with 1 if there is a problem; warnings do not count.").parse(words)
    from hvdtrain.install.doctor import examine

    problems = 0
    for finding in examine():
        say(f"{finding.level:9}{finding.subject:15}{finding.text}")
        if finding.remedy:
            say(f"{'':24}remedy: {finding.remedy}")
        problems += finding.level == "problem"
    return 1 if problems else 0
