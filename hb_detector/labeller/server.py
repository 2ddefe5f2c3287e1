"""Open a labelling session, and serve it on the loopback interface."""

import logging
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from werkzeug.serving import BaseWSGIServer, make_server

from hb_detector.core.errors import OutputError, SettingError, SourceError
from hb_detector.core.output import check_model_output_path, check_output_path, lock_output
from hb_detector.core.paths import get_source_name
from hb_detector.core.settings import TrainingSettings
from hb_detector.labeller.access import AccessTokens
from hb_detector.labeller.app import create_app
from hb_detector.labeller.jobs import JobRunner
from hb_detector.labeller.session import Session
from hb_detector.labeller.store import LabelStore
from hb_detector.labels.page_file import get_default_label_path
from hb_detector.sources.spec import SourceSpec

HOST = '127.0.0.1'
DEFAULT_PORT = 8642


@contextmanager
def open_session(
    spec: SourceSpec, labels: Path | None, model: Path | None, settings: TrainingSettings
) -> Iterator[Session]:
    """Open a source. `labels` and `model` default to ./NAME_labels.json and ./NAME.hbm."""
    name = get_source_name(spec.path)
    labels = (labels or get_default_label_path(spec.path)).expanduser()
    model = (model or Path(f'{name}.hbm')).expanduser()
    check_output_path(labels, spec.input_paths)
    check_model_output_path(model, [*spec.input_paths, labels])
    if labels.suffix.lower() != '.json' and not labels.exists():
        raise OutputError(f'{labels} will contain COCO labels. Use the suffix .json.')
    if labels.resolve() == model.resolve():
        raise OutputError(f'{model} is also the label file. Give the model the suffix .hbm.')
    with lock_output(labels), spec.open() as source:
        if not source.frames:
            raise SourceError(f'{spec.path} has no readable frame. Copy it again.')
        store = LabelStore(source, labels, spec.labels)
        with closing(JobRunner(source)) as jobs:
            yield Session(name, source, store, jobs, model, settings)


def create_server(session: Session, port: int | None, tokens: AccessTokens) -> BaseWSGIServer:
    """Return a server on `port`. None selects DEFAULT_PORT if it is free, or else any port."""
    logging.getLogger('werkzeug').setLevel(logging.WARNING)  # disable the access log
    for candidate_port in (DEFAULT_PORT, 0) if port is None else (port,):
        # Bound here, because werkzeug calls sys.exit if binding fails.
        with suppress(OSError), socket.create_server((HOST, candidate_port)) as listener:
            app = create_app(session, tokens)
            return make_server(HOST, candidate_port, app, threaded=True, fd=listener.fileno())
    raise SettingError(f'Cannot listen on port {port}. Choose another --port.')
