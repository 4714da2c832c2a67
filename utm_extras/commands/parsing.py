"""Reading a command's flags."""

import argparse
from collections.abc import Container
from functools import partial

import utm
from utm_extras.settings import Settings, unknown

LOADING = {"batch_size", "dtype", "multihost"}  # How a saved model is run


def parse(parser: argparse.ArgumentParser, words: list[str], names: Container[str]) -> utm.Record:
    parser.allow_abbrev = False
    parser.error = partial(utm.require, False)  # type: ignore  # One line, and no usage
    flags, others = utm.parse(parser, words, Settings, names)
    if others:
        raise utm.Refusal(unknown(others[0]))
    return flags
