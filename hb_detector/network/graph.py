"""Build an ONNX graph from arrays, and run it in onnxruntime or else in OpenCV.

onnx is imported on use, because it is slow to import and the other methods do not need it.
"""

import threading
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import cv2
import numpy as np

from hb_detector.core.boxes import Array

Session = Callable[[Array], list[Array]]

OPSET_VERSION, IR_VERSION = 13, 7
INPUT = 'images'  # float32 (n, 3, height, width), from `convert_images`


class GraphBuilder:
    """Collects nodes. A tensor is referred to by its name."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add_node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        """Append a node and return its output. Array inputs become float32 constants."""
        import onnx

        output = f'{operator}_{len(self._nodes)}'
        names = [self._add_constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        self._nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def add_convolution(
        self, tensor: str, weights: Array, bias: Array, stride: int = 1, is_depthwise: bool = False
    ) -> str:
        """Append a zero-padded convolution with `weights` of shape (out, in, side, side)."""
        side = weights.shape[-1]
        return self.add_node(
            'Conv',
            tensor,
            weights,
            bias,
            kernel_shape=[side, side],
            pads=[side // 2] * 4,
            strides=[stride, stride],
            group=len(weights) if is_depthwise else 1,
        )

    def add_pooling(self, tensor: str, side: int) -> str:
        """Append the mean of each `side` x `side` block."""
        return self.add_node('AveragePool', tensor, kernel_shape=[side] * 2, strides=[side] * 2)

    def create_session(self, outputs: Sequence[str], thread_count: int = 1) -> Session:
        """Return a thread-safe function from the input tensor to `outputs`."""
        import onnx

        graph = onnx.helper.make_graph(
            self._nodes,
            'hb_detector',
            [onnx.helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, ['n', 3, 'h', 'w'])],
            [
                onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
                for name in outputs
            ],
            self._constants,
        )
        opsets = [onnx.helper.make_opsetid('', OPSET_VERSION)]
        content = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        if find_spec('onnxruntime'):
            return _create_onnxruntime_session(content.SerializeToString(), thread_count)
        return _create_opencv_session(content.SerializeToString(), outputs)

    def _add_constant(self, array: Array) -> str:
        import onnx

        name = f'constant_{len(self._constants)}'
        self._constants.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
        return name


def _create_onnxruntime_session(content: bytes, thread_count: int) -> Session:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 3
    options.add_session_config_entry('session.force_spinning_stop', '1')  # idle threads sleep
    session = onnxruntime.InferenceSession(content, options, ['CPUExecutionProvider'])
    return lambda images: session.run(None, {INPUT: images})


def _create_opencv_session(content: bytes, outputs: Sequence[str]) -> Session:
    network, lock = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8)), threading.Lock()

    def run_network(images: Array) -> list[Array]:
        with lock:
            network.setInput(images)
            return [output.copy() for output in network.forward(list(outputs))]

    return run_network
