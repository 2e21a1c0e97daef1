"""A command's flags as settings, without the command."""

from hvdtrain.cli.parsing import Parser, settings_of


def parse_config(command, words):
    return Parser(command).parse_settings(words, settings_of(command))[0]
