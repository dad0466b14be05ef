"""The one logger that all notices and warnings go to. Users configure it by its name."""

import logging

log = logging.getLogger("swinkit")
