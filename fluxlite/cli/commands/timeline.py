"""Draw nodes against time, as SVG: which jobs waited, and their prologs, runs and epilogs."""

import sys
import time
from argparse import Namespace

from fluxlite.cli import arguments, sim_options
from fluxlite.cli.parser import Parser
from fluxlite.connection import Connection
from fluxlite.errors import Error
from fluxlite.formats import hostlist, idset
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.sim.checks.sharing import ReservationsHold
from fluxlite.sim.eventlogs.stored import audit_instance, bookings_of
from fluxlite.sim.timeline import Chart, ChartedNode, extent


def configure(parser: Parser) -> None:
    parser.runs(main)
    option = parser.add_argument
    option("-o", "--output", metavar="FILE", default="-", help="write this file, and not standard output")
    option("--since", metavar="WHEN", help="begin at this time, as in --since=-2h")
    option("--until", metavar="WHEN", help="end at this time")
    option("--seed", metavar="N", type=sim_options.seed, help="draw this simulated run, and not the instance")
    sim_options.add_world_options(parser)


def main(args: Namespace) -> None:
    for name in "jobs", "features", "jobtap", "conf", "setattr", "dependency", "patience":
        if args.seed is None and getattr(args, name):
            raise Error(f"--{name} goes with --seed")
    if args.seed is not None and (args.since or args.until):
        raise Error("--since and --until are for an instance, not for --seed")
    svg = (_of_instance(args) if args.seed is None else _of_seed(args)).svg().encode()
    if args.output == "-":
        sys.stdout.buffer.write(svg)
    else:
        with open(args.output, "wb") as file:
            file.write(svg)


def _of_instance(args: Namespace) -> Chart:
    since = None if args.since is None else arguments.moment(args.since)
    until = None if args.until is None else arguments.moment(args.until)
    if since is not None and until is not None and until <= since:
        raise Error("--until must be later than --since")
    connection = Connection()
    everything = ResourceSet.from_json(connection.call("resource.list", {})["views"][0])
    names = dict(zip(idset.members(everything.ranks), hostlist.decode(everything.nodelist), strict=True))
    nodes = {
        rank: ChartedNode(names[rank], group.cores)
        for group in everything.groups
        for rank in idset.members(group.ranks)
    }
    jobs = list(audit_instance(connection).jobs.values())
    first, last = extent(jobs, now=time.time())
    start, end = max(first, since or first), min(last, until or last)
    if end < start:
        raise Error("no job was active in that time")
    caption = time.strftime("from %Y-%m-%d %H:%M:%S %Z", time.localtime(start))
    return Chart(jobs, nodes, start, end, caption, bookings_of(connection))


def _of_seed(args: Namespace) -> Chart:
    from fluxlite.sim.seeds import run_seed  # It imports trio, which only a seed needs.

    world = run_seed(args.seed, sim_options.world_options(args))
    nodes = {
        machine.rank: ChartedNode(world.hosts[machine.rank], (1 << sum(machine.hardware.sockets)) - 1)
        for machine in world.machines
    }
    jobs = list(world.checker.audit.jobs.values())
    ending = f", until it broke {world.context.violation.invariant}" if world.context.violation else ""
    caption = f"simulated with seed {args.seed}, through {world.context.injected.total()} faults{ending}"
    reservations = world.checks.get(ReservationsHold)
    bookings = reservations.bookings if reservations else []
    return Chart(jobs, nodes, *extent(jobs, now=world.clock.now), caption, bookings)
