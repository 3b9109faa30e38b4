"""The code that runs in a worker process, and the messages that configure it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from threading import Event

from cognition_protocols.analysis.core import AnalysisTask, run_analysis_steps
from cognition_protocols.base.errors import Error, JudgeUnavailable
from cognition_protocols.judge.service import SessionJudge
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.runtime.child_process import Channel, tune_gc
lazy from cognition_protocols.judge import JudgeSettings
lazy from cognition_protocols.judge.middleware import InstalledMiddleware
lazy from cognition_protocols.judge.prompts import Prompt
lazy from cognition_protocols.judge.providers import Reply
lazy from cognition_protocols.protocols.declared import ProtocolDefinition


@dataclass(frozen=True)
class SetupMessage:
    """The parent's first message. The worker replies with the names of its plugins."""

    judge: JudgeSettings | None
    #: By logger name.
    log_levels: Mapping[str, int]


@dataclass(frozen=True)
class DeclareMessage:
    """Replaces the worker's set of declared protocols."""

    definitions: Mapping[str, ProtocolDefinition]


class _JudgeProxy:
    def __init__(self, channel: Channel, settings: JudgeSettings) -> None:
        self._channel, self.settings = channel, settings
        self.middleware = InstalledMiddleware()

    def send(self, prompt: Prompt, cancelled: Event) -> Reply:
        if cancelled.is_set():
            raise JudgeUnavailable("the analysis ended before the judge request was sent")
        self._channel.send(prompt)
        reply: Reply | Error = self._channel.receive()
        if isinstance(reply, Error):
            raise reply
        return reply


class _ForwardingLogHandler(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Turns the message and the traceback into text.
            fields = {
                key: value
                for key, value in vars(record).items()
                if type(value) in (str, int, float, bool)
            }
            self._channel.send(logging.makeLogRecord(fields | {"msg": record.message}))
        except Exception:
            self.handleError(record)


def serve_tasks(channel: Channel) -> None:
    setup: SetupMessage = channel.receive()
    # The parent has loaded the same plugins and logged their errors.
    logging.basicConfig(handlers=[logging.NullHandler()])
    try:
        catalog = Catalog.load()
    except Error as error:
        channel.send(Error(str(error)))
        return
    logging.basicConfig(handlers=[_ForwardingLogHandler(channel)], force=True)
    logging.captureWarnings(True)
    for name, level in setup.log_levels.items():
        logging.getLogger(name).setLevel(level)
    tune_gc()
    channel.send((list(catalog.detectors.names()), list(catalog.evaluators.names())))

    client = _JudgeProxy(channel, setup.judge) if setup.judge else None
    while True:
        _handle_message(channel.receive(), channel, catalog, client)


def _handle_message(
    message: AnalysisTask | DeclareMessage,
    channel: Channel,
    catalog: Catalog,
    client: _JudgeProxy | None,
) -> None:
    if isinstance(message, DeclareMessage):
        for name in catalog.declared.keys() - message.definitions.keys():
            catalog.remove_definition(name)
        for definition in message.definitions.values():
            catalog.add_definition(definition)
        return
    judge = SessionJudge(client, message.options.judge_policy)
    for step in run_analysis_steps(catalog, message, judge, channel.send):
        if not step.pending:
            # A thread that an evaluator leaked must not send prompts during the next analysis.
            judge.cancel()
        channel.send(step)
