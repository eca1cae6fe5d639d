"""Which plugins are loaded: the defaults, then the configuration's, then what the owner changed by hand.

The last are stored, so that a restart cannot silently drop an epilog.
"""

import shlex
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from inspect import GEN_CLOSED, getgeneratorstate
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from fluxlite import plugin_classes
from fluxlite.broker.call import Call
from fluxlite.broker.module import Request, serves
from fluxlite.broker.module_context import Host
from fluxlite.config import Config
from fluxlite.config.banks import Priority
from fluxlite.config.jobs import PluginDirective
from fluxlite.errors import Error
from fluxlite.formats.text import nearest
from fluxlite.jobtap import Plugin
from fluxlite.plugins import DEFAULT_JOBTAP, ESSENTIAL_JOBTAP
from fluxlite.plugins.job_manager import requests
from fluxlite.plugins.job_manager.jobtap import loader
from fluxlite.plugins.job_manager.jobtap.containment import FailedOnJob
from fluxlite.plugins.job_manager.jobtap.dispatch import Dispatcher
from fluxlite.plugins.job_manager.jobtap.install import Installer, Introduction
from fluxlite.plugins.job_manager.jobtap.loader import Source
from fluxlite.plugins.job_manager.jobtap.plugin import LoadedPlugin
from fluxlite.plugins.job_manager.jobtap.topics import subscriptions
from fluxlite.plugins.job_manager.model import json_values
from fluxlite.plugins.job_manager.table import JobTable

STEPS_AT_ONCE = 10_000  # Of an introduction, before a new configuration is taken or refused.


class Change(NamedTuple):
    """What a new configuration does to the plugins."""

    configured: dict[str, Source]
    names: list[str]
    new: list[tuple[LoadedPlugin, Introduction]]


class Registry:
    def __init__(
        self,
        host: Host,
        table: JobTable,
        dispatcher: Dispatcher,
        installer: Installer,
        make: Callable[[Source], LoadedPlugin],
    ) -> None:
        self._host = host
        self._table = table
        self._dispatcher = dispatcher
        self._installer = installer
        self._make = make
        self._by_hand = self._host.saved("plugins", dict[str, Source | None]) or {}  # None: removed.
        self._added: list[str] = []  # Those loaded by hand that replaced none, and so are called last.
        self._config = self._host.config
        self._change: Change | None = None
        self._queue: deque[Iterator[int]] = deque()  # Loads and removals, which are done one at a time.
        self._loading: list[LoadedPlugin] = []
        self._reconfigured: set[str] = set()  # Those that a configuration has changed during a load by hand.
        self._configured = _plugins_of(self._config)

    def recover(self, held: list[int]) -> Iterator[int]:
        wanted = self._configured | self._by_hand
        for name in self._host.saved("plugins-added", list[str]) or ():
            if name in wanted:
                wanted[name] = wanted.pop(name)
                self._added.append(name)
        for plugin in [self._restore(source) for source in wanted.values() if source is not None]:
            if plugin is None:
                continue
            try:
                yield from self._installer.introduce(plugin, held)
            except FailedOnJob as error:
                self._suspend(plugin, error)
            else:
                yield from self._installer.install([plugin])
        self._installer.close_orphaned_holds()
        self._warn_of_idle_stages()
        self._warn_of_idle_weights()

    def _warn_of_idle_weights(self) -> None:
        if (factors := self._dispatcher.factors) and not self._loading:
            for warning in factors.idle_weights():
                self._host.log("warning", warning)

    def _suspend(self, plugin: LoadedPlugin, error: FailedOnJob) -> None:
        self._installer.suspend(plugin, str(error))
        source = plugin.source
        settings = [f"{key}={loader.as_typed(value)}" for key, value in source.settings.items()]
        self._host.log(
            "err",
            f"plugin {plugin.name} is suspended, since it {error.report()}"
            "Running jobs go on, and no other job starts."
            f" Mend it and run `fluxlite jobtap load {shlex.join([source.origin, *settings])}`,"
            f" or go on without it: `fluxlite jobtap remove {shlex.quote(plugin.name)}`.",
        )

    def _warn_of_idle_stages(self) -> list[str]:
        table = self._host.config.job_manager
        stages = [kind for kind in ("prolog", "epilog") if getattr(table, kind) is not None]
        if not stages or "perilog" in self._dispatcher.plugins:
            return []
        cure = "`fluxlite jobtap load perilog` loads it"
        if "perilog" not in self._configured:
            cure = 'add { load = "perilog" } at the end of job-manager.plugins'
        warning = f"the configured {' and '.join(stages)} will not run without the plugin perilog: {cure}"
        self._host.log("warning", warning)
        return [warning]

    def _restore(self, source: Source) -> LoadedPlugin | None:
        """With no job manager there is no `jobtap remove`, so the configuration can stand in for it."""
        try:
            return self._make(source)
        except Error as error:
            if source.name not in self._by_hand:
                raise
            directives = self._config.job_manager.plugins
            if not any(each.remove and _matching(each.remove, [source.name]) for each in directives):
                cure = f'add {{"remove": "{source.name}"}} to job-manager.plugins'
                raise Error(f"{error} (to start without this plugin, {cure})") from None
            self._host.log("warning", f"plugin {source.name} is removed: {error}")
            self._by_hand[source.name] = None
            self._host.save("plugins", self._by_hand)
            return None

    def configure(self, config: Config) -> None:
        """Raises unless every new plugin loads, and every other takes the configuration.

        Another module may yet refuse it, so no plugin is replaced until `configured`.
        """
        if config is self._config:
            return
        self._config = config
        self._table.settle()
        self._call_off()
        configured = _plugins_of(config)
        changed = [
            name
            for name in self._configured | configured
            if configured.get(name) != self._configured.get(name)
        ]
        self._change = change = Change(configured, changed, [])
        try:
            for name in changed:
                if name in configured:
                    plugin = self._make(configured[name])
                    change.new.append((plugin, introduction := self._introduce(plugin)))
                    deque(islice(introduction, STEPS_AT_ONCE), maxlen=0)
            for plugin in (*self._dispatcher.plugins.values(), *self._loading):
                if plugin.name not in changed and plugin.failure is None and not plugin.closed:
                    self._dispatcher.configure(plugin, config)
        except Error:
            self._call_off()
            raise

    def _call_off(self) -> None:
        change, self._change = self._change, None
        for plugin, introduction in change.new if change else ():
            introduction.close()
            plugin.close()

    def configured(self) -> None:
        change, self._change = self._change, None
        if change is None:
            return
        if change.names:
            self._carry_out(change)
            self._warn_of_idle_weights()
        self._warn_of_idle_stages()

    def _carry_out(self, change: Change) -> None:
        before, self._configured = self._configured, change.configured
        self._reconfigured.update(change.names)
        for name in change.names:
            self._by_hand.pop(name, None)  # The later word counts.
            if name not in change.configured and name in self._dispatcher.plugins:
                self._installer.uninstall(name)
        self._host.save("plugins", self._by_hand)
        if any(getgeneratorstate(introduction) != GEN_CLOSED for _, introduction in change.new):
            self._loading += [plugin for plugin, _ in change.new]
            names = ", ".join(plugin.name for plugin, _ in change.new)
            self._host.log(
                "warning",
                f"not loaded yet, since there are many jobs to be shown: {names}."
                " See `fluxlite jobtap list`, and for a failure `fluxlite dmesg`",
            )
            self._in_turn(self._finish_change(change, before))
        else:
            self._host.in_slices(self._installer.install([plugin for plugin, _ in change.new]))

    def _finish_change(self, change: Change, before: dict[str, Source]) -> Iterator[int]:
        """There were too many jobs to show them all to the new plugins first. A failure is in the log."""
        for plugin, introduction in change.new:
            failed = True
            with suppress(Error):
                yield from introduction
                failed = False
            if self._configured.get(plugin.name) != plugin.source:
                plugin.close()
            elif not failed:
                yield from self._installer.install([plugin])
            elif plugin.name in before:  # So that the next `config reload` tries it again.
                self._configured[plugin.name] = before[plugin.name]
            else:
                del self._configured[plugin.name]
            self._loading.remove(plugin)

    def _introduce(self, plugin: LoadedPlugin) -> Introduction:
        try:
            yield from self._installer.introduce(plugin)
        except FailedOnJob as error:
            plugin.close()
            self._host.log("warning", f"plugin {plugin.name} is not loaded: it {error.report()}")
            cause = plugin_classes.describe_failure(plugin.source.origin, error.error)
            raise Error(f"{cause} (in {error.where}; nothing has changed)") from None

    def _in_turn(self, steps: Iterator[int]) -> None:
        self._queue.append(steps)
        if len(self._queue) == 1:
            self._host.in_slices(self._work_off())

    def _work_off(self) -> Iterator[int]:
        while self._queue:
            yield from self._queue[0]
            self._queue.popleft()

    @serves("jobtap.load")
    def load(self, call: Call, request: requests.LoadPlugin) -> None:
        self._in_turn(_refusing(call, self._load(call, request)))

    def _load(self, call: Call, request: requests.LoadPlugin) -> Iterator[int]:
        self._table.settle()
        doomed = self._named(request.remove) if request.remove else []
        source = loader.find(request.source, request.settings)
        plugin = self._make(source)
        self._loading.append(plugin)
        self._reconfigured.clear()
        try:
            yield from self._introduce(plugin)
        finally:
            self._loading.remove(plugin)
        if plugin.name in self._reconfigured:  # It has the old configuration, and the later word counts.
            plugin.close()
            raise Error(f"plugin {plugin.name} is not loaded, since a new configuration changed it meanwhile")
        self._remove([name for name in doomed if name != plugin.name and name in self._dispatcher.plugins])
        self._by_hand[plugin.name] = source
        self._host.save("plugins", self._by_hand)
        if plugin.name not in self._dispatcher.plugins:
            self._added = [*(name for name in self._added if name != plugin.name), plugin.name]
            self._host.save("plugins-added", self._added)
        yield from self._installer.install([plugin])
        call.reply(self._warn_of_idle_stages() if "perilog" in doomed else [])

    @serves("jobtap.remove")
    def remove(self, call: Call, request: requests.NamePlugin) -> None:
        self._in_turn(_refusing(call, self._remove_named(call, request.name)))

    def _remove_named(self, call: Call, pattern: str) -> Iterator[int]:
        self._table.settle()
        names = self._named(pattern)
        self._remove(names)
        call.reply(self._warn_of_idle_stages() if "perilog" in names else [])
        yield len(names)

    def _remove(self, names: list[str]) -> None:
        for name in names:
            self._installer.uninstall(name)
            self._by_hand[name] = None
        self._host.save("plugins", self._by_hand)

    def _named(self, pattern: str) -> list[str]:
        names = _matching(pattern, list(self._dispatcher.plugins))
        if not names and pattern != "all":
            raise Error(f"no plugin {pattern} is loaded{nearest(pattern, list(self._dispatcher.plugins))}")
        return names

    @serves("jobtap.list", reads=True)
    def list_plugins(self, call: Call, request: Request) -> None:
        plugins = self._dispatcher.plugins.values()
        call.reply(
            [
                requests.LoadedPlugin(p.name, p.source.origin, p.name in ESSENTIAL_JOBTAP, p.failure)
                for p in plugins
            ]
        )

    @serves("jobtap.query", reads=True)
    def query(self, call: Call, request: requests.NamePlugin) -> None:
        names = self._named(request.name)
        if len(names) != 1:
            raise Error(f"{request.name} names {len(names)} plugins, not one")
        plugin = self._dispatcher.plugins[names[0]]
        if plugin.failure is not None:
            raise Error(f"plugin {plugin.name} is suspended, since it {plugin.failure}")
        kind: type = type(plugin.made)
        declared = plugin_classes.declared_settings(kind, Plugin)
        facts: dict[str, Any] = {
            "name": plugin.name,
            "path": plugin.source.origin,
            "settings": {name: getattr(plugin.made, name, None) for name in declared},
            "topics": list(dict.fromkeys(subscription.topic for subscription in subscriptions(kind))),
        }
        try:
            for _, answer in self._dispatcher.ask(plugin, "plugin.query"):
                facts |= answer or {}
            call.reply(msgspec.Raw(msgspec.json.encode(facts, enc_hook=_as_json)))
        except (TypeError, ValueError, RecursionError) as error:
            raise Error(
                f"plugin {plugin.name} must answer plugin.query with a dict of JSON values: {error}"
            ) from None


def _refusing(call: Call, steps: Iterator[int]) -> Iterator[int]:
    try:
        yield from steps
    except Error as error:
        call.refuse(str(error).encode(errors="backslashreplace").decode())


def _as_json(value: object) -> object:
    return json_values.number(value) if isinstance(value, int | float) else str(value)


def _plugins_of(config: Config) -> dict[str, Source]:
    """Those that a table loads have its digest as a setting, and so are loaded anew when it changes."""
    sources = configured_plugins(config.job_manager.plugins)
    for name, is_wanted, tables in (
        ("priority-factors", config.priority != Priority(), config.priority),
        ("banks", config.banks, (config.banks, config.priority)),
    ):
        if is_wanted:
            sources[name] = Source(name, {"digest": f"{zlib.crc32(repr(tables).encode()):08x}"})
    return sources


def configured_plugins(directives: tuple[PluginDirective, ...]) -> dict[str, Source]:
    sources = {name: Source(name) for name in DEFAULT_JOBTAP}
    for directive in directives:
        for name in _matching(directive.remove, list(sources)) if directive.remove else ():
            del sources[name]
        if directive.load is not None:
            source = loader.find(directive.load, directive.conf)
            sources[source.name] = source
    return sources


def _matching(pattern: str, names: list[str]) -> list[str]:
    """A glob passes over the essential plugins, without which ordinary jobs stop working."""
    pattern = pattern.rpartition("/")[2].removesuffix(".so")
    exact = [name for name in (pattern, f"{pattern}.py") if name in names]
    glob = "*" if pattern == "all" else pattern
    return exact[:1] or [name for name in names if fnmatchcase(name, glob) and name not in ESSENTIAL_JOBTAP]
