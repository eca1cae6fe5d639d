"""The options that describe a simulated run, which sim and timeline share."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from fluxlite import option_values
from fluxlite.cli.parser import Parser
from fluxlite.config import load
from fluxlite.errors import Error
from fluxlite.formats import duration
from fluxlite.formats.text import quoted
from fluxlite.sim.cluster.scenario import Mark, Options
from fluxlite.sim.features.registry import FEATURES

MOST_JOBS = 10_000
LEAST_PATIENCE_S = 180.0  # A job may take nearly this long to get over its faults.
MOST_PATIENCE_S = 7 * 86400.0


def add_world_options(parser: Parser) -> None:
    option = parser.add_argument
    option(
        "--jobs",
        metavar="N",
        type=partial(bounded_count, "--jobs", MOST_JOBS),
        help="submit N jobs in each seed (default 22)",
    )
    option(
        "--features",
        metavar="NAME,...",
        type=_features,
        help="switch these on in every seed, as in Pools,Preemption",
    )
    option(
        "--jobtap",
        metavar=("FILE", "KEY=VALUE"),
        nargs="+",
        action="append",
        default=[],
        help="load this plugin, with these settings",
    )
    option("--stand-ins", metavar="FILE", help="replace what plugins call outside with this file's functions")
    option(
        "--conf",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="set this on top of the configuration",
    )
    option(
        "--setattr", metavar="KEY[=VALUE]", action="append", default=[], help="give some jobs this attribute"
    )
    option("--dependency", metavar="URI", action="append", default=[], help="give some jobs this dependency")
    option(
        "--patience",
        metavar="DURATION",
        type=_patience,
        help="call jobs stranded if none gets further in this much virtual time (default 10m)",
    )


def seed(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise Error(f"a seed is a whole number of at most 18 digits, not {quoted(text)}")
    return int(text)


def bounded_count(option: str, most: int, text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", text.strip()) and 1 <= int(text) <= most):
        raise Error(f"{option} must be a number from 1 to {most}, not {quoted(text)}")
    return int(text)


def _features(text: str) -> tuple[str, ...]:
    known = {kind.__name__.lower(): kind.__name__ for kind in FEATURES}
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in known:
            raise Error(f"there is no feature {quoted(name)}: there are {', '.join(sorted(known.values()))}")
    return tuple([known[name] for name in names])


def _patience(text: str) -> float:
    seconds = duration.parse(text)
    if not LEAST_PATIENCE_S <= seconds <= MOST_PATIENCE_S:
        least, most = duration.encode(LEAST_PATIENCE_S), duration.encode(MOST_PATIENCE_S)
        raise Error(f"--patience must be from {least} to {most}, not {quoted(text)}")
    return seconds


def world_options(args: Namespace) -> Options:
    plugins = []
    for origin, *settings in args.jobtap:
        for setting in settings:
            if "=" not in setting:
                raise Error(
                    f"--jobtap: {quoted(setting)} is not KEY=VALUE; give each plugin a --jobtap of its own"
                )
        path = os.path.abspath(origin) if "/" in origin or origin.endswith(".py") else origin
        plugins.append((path, dict(setting.split("=", 1) for setting in settings)))
    usual = Options()
    options = Options(
        jobs=args.jobs or usual.jobs,
        features=args.features or (),
        overrides=tuple(source for setting in args.conf for source in load.read_setting(setting)),
        plugins=tuple(plugins),
        stand_ins=os.path.abspath(args.stand_ins) if args.stand_ins else "",
        marks=tuple(_marks(args)),
        patience_s=args.patience or usual.patience_s,
    )
    if options.stand_ins and not options.site_plugins():
        raise Error("--stand-ins needs a plugin to call them: see --jobtap")
    return options


def _marks(args: Namespace) -> Iterator[Mark]:
    for text in *args.setattr, *args.dependency:
        if not text.isprintable():
            raise Error(f"{quoted(text)} could not be printed in the command that replays a seed")
    for text in args.setattr:
        key, value = option_values.setting(text)
        yield Mark(f"--setattr {text}", f"attributes.{option_values.attribute_path(key)}", value)
    for uri in args.dependency:
        yield Mark(f"--dependency {uri}", "attributes.system.dependencies", option_values.dependencies(uri))
