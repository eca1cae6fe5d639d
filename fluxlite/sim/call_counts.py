"""How often a site's callbacks are called, so that one which no job reaches is seen to be untested."""

from collections import Counter
from contextlib import AbstractContextManager
from functools import cached_property, wraps
from unittest.mock import patch

import msgspec

from fluxlite.plugins.job_manager.tap import loader
from fluxlite.plugins.job_manager.tap.topics import JOB_TOPICS
from fluxlite.plugins.job_manager.tap.views import Callback, LoadedPlugin


def counting(origins: list[str], calls: Counter[str]) -> AbstractContextManager[object]:
    """Count in `calls` those to the plugins that are loaded from `origins`."""
    bind = vars(LoadedPlugin)["callbacks"].func
    names = {loader.find(origin, {}).name for origin in origins}

    def counted(callback: Callback) -> Callback:
        name = f"{callback.plugin.name} {callback.function.__name__}"
        if callback.topic not in JOB_TOPICS:  # Jobs reach these only if they ask for them.
            name += f" ({callback.topic})"
        calls[name] += 0

        @wraps(callback.function)
        def function(*args: object, **keywords: object) -> object:
            calls[name] += 1
            return callback.function(*args, **keywords)

        return msgspec.structs.replace(callback, function=function)

    def callbacks(plugin: LoadedPlugin) -> list[Callback]:
        return [counted(each) if plugin.name in names else each for each in bind(plugin)]

    stand_in = cached_property(callbacks)
    stand_in.__set_name__(LoadedPlugin, "callbacks")
    return patch.object(LoadedPlugin, "callbacks", stand_in)
