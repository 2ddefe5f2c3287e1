"""Write a ROS 2 bag without ROS."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from rosbags.rosbag2 import StoragePlugin, Writer

from hb_detector.bags.records import load_typestore
from hb_detector.bags.storage import URI_RESERVED_CHARACTERS
from hb_detector.core.errors import OutputError
from hb_detector.core.output import replace_atomically
from hb_detector.messages.detections import get_stamp

BAG_VERSION: Final = 8  # Humble cannot read the QoS entries of later versions
STORAGE_PLUGINS = {'.mcap': StoragePlugin.MCAP, '.db3': StoragePlugin.SQLITE3}


@contextmanager
def open_bag_writer(path: Path) -> Iterator[Callable[[str, Any, int], None]]:
    """Yield a function that writes (topic, message, log time in ns). The bag appears atomically.

    It is a directory of MCAP, or one file if `path` ends in .mcap or .db3.
    """
    if path.suffix == '.db3' and URI_RESERVED_CHARACTERS & set(str(path.resolve().parent)):
        raise OutputError(f'rosbags cannot write {path} in a path with ?, # or %. Write .mcap.')
    store = load_typestore()
    connections: dict[str, Any] = {}

    def write_message(topic: str, message: Any, time: int) -> None:
        msgtype = message.__msgtype__
        if topic not in connections:
            connections[topic] = writer.add_connection(topic, msgtype, typestore=store)
        writer.write(connections[topic], time, store.serialize_cdr(message, msgtype))

    with replace_atomically(path) as temporary_path:
        if path.exists():  # checked under the lock, since another process may have just written it
            raise OutputError(f'{path} exists, and a bag is never replaced. Choose another path.')
        is_file = path.suffix in STORAGE_PLUGINS
        directory = temporary_path.with_name('bag') if is_file else temporary_path
        plugin = STORAGE_PLUGINS.get(path.suffix, StoragePlugin.MCAP)
        try:
            with Writer(directory, version=BAG_VERSION, storage_plugin=plugin) as writer:
                yield write_message
        except sqlite3.Error as error:
            raise OutputError(f'Cannot write {path}: {error}. Check the free space.') from error
        if is_file:
            (directory / f'bag{path.suffix}').rename(temporary_path)


def write_bag(path: Path, messages: Iterable[tuple[str, Any]]) -> None:
    """Write (topic, message) pairs to a new bag, with the header stamps as log times."""
    with open_bag_writer(path) as write_message:
        for topic, message in messages:
            write_message(topic, message, get_stamp(message))
