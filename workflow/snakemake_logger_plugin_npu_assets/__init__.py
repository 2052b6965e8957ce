"""Snakemake's logger for npu-assets: during a build, the workflow words the progress itself.

Snakemake imports every plugin whenever it starts, so this imports nothing of npu_assets.
"""

import logging
import sys
from collections.abc import Callable
from typing import ClassVar

from snakemake_interface_logger_plugins.base import LogHandlerBase

_PREAMBLE = ("host: ", "Building DAG of jobs", "Workflow has started", "Assuming unrestricted")


class LogHandler(LogHandlerBase):
    """This handler passes Snakemake's records to the run, and prints those it does not word."""

    listener: ClassVar[Callable[[logging.LogRecord], None] | None] = None
    """Set by a run, which then gets every record."""
    is_brief: ClassVar[bool] = False
    """Whether Snakemake's own log is held back while a run listens."""
    is_quiet: ClassVar[bool] = False

    writes_to_stream = True
    writes_to_file = has_filter = has_formatter = needs_rulegraph = False

    def __post_init__(self) -> None:
        asked = self.common_settings
        LogHandler.is_brief = not (asked.verbose or asked.printshellcmds or asked.debug_dag)
        LogHandler.is_quiet = bool(asked.quiet)
        logging.raiseExceptions = False  # on a full disk, each record would bring a traceback

    def emit(self, record: logging.LogRecord) -> None:
        """Pass a record to the listener, and print it unless the log is held back."""
        if listener := LogHandler.listener:
            listener(record)
        if self.is_brief and (listener or record.getMessage().startswith(_PREAMBLE)):
            return
        if (text := self.format(record)) and text != "None":
            print(text, file=sys.stdout if self.common_settings.stdout else sys.stderr, flush=True)
