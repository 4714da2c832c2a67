"""The command line, when it has a command or a flag that utm.py lacks."""

import argparse
import os
import sys

import utm
from utm import Record, require
from utm_extras.commands import report, solve
from utm_extras.commands.parsing import LOADING, parse
from utm_extras.data import retest
from utm_extras.recipe import Config, keep_programs
from utm_extras.runs.starting import check_folder, inherit


def train(words: list[str]) -> Record:
    usage = "utm [flags]  or  utm eval|solve|report --help"
    parser = argparse.ArgumentParser(usage=usage)
    flags = parse(parser, words, vars(Config()).keys() - {"answers"})
    config = utm.Config(**inherit(flags))
    check_folder(config)
    return utm.train(config)


def evaluate(words: list[str]) -> Record:
    parser = argparse.ArgumentParser("utm eval", description="Score a run's latest checkpoint.")
    parser.add_argument("run_dir")
    flags = parse(parser, words, {*Config.TESTING, *LOADING, "data", "answers"})
    require(not os.path.exists(flags.get("answers", "")), f"{flags.get('answers')} already exists")
    if "data" in flags:
        flags["other"] = retest.test_data(utm.Run(flags["run_dir"]), flags.pop("data"))
    flags.setdefault("breakdown", True)  # So that the extras' `evaluate` scores any run
    return utm.eval_command(**flags)


COMMANDS = {"eval": evaluate, "solve": solve.command, "report": report.command}


def dispatch(words: list[str]) -> Record:
    if words and words[0] in COMMANDS:
        if "--multihost" not in words:
            keep_programs()
        return COMMANDS[words[0]](words[1:])
    return train(words)


def main() -> None:
    """The installed `utm` command."""
    utm.run_command(sys.argv[1:])
