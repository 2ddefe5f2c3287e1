"""The detector node's executable."""

import sys

from hb_detector.ros.gc_tuning import defer_garbage_collection


def main() -> int:
    """Return the exit code: 0 on Ctrl-C, 1 for an invalid model or parameter."""
    defer_garbage_collection()  # before the slow imports
    import cv2

    from hb_detector.ros.detector import DetectorNode
    from hb_detector.ros.lifecycle import run_node

    cv2.setNumThreads(1)  # only the `threads` parameter sets the core count
    return run_node('hb_detector', DetectorNode.run, interrupted_code=0, node_class=DetectorNode)


if __name__ == '__main__':
    sys.exit(main())
