"""The convolutional stages of MobileNetV3-Small (Howard et al., 2019), as a graph."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hb_detector.core.boxes import Array
from hb_detector.features.jit import kernel
from hb_detector.network.graph import INPUT, GraphBuilder
from hb_detector.network.perceptron import Layer

PIXEL_MEANS, PIXEL_STDS = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # ImageNet's, RGB
STEM_CHANNELS, TOP_CHANNELS = 16, 576


class Block(NamedTuple):
    """An inverted residual block."""

    side: int  # of the depthwise kernel
    hidden_channels: int
    output_channels: int
    squeeze_channels: int  # 0: no squeeze-and-excitation gate
    stride: int


STAGES = (
    (Block(3, 16, 16, 8, 2),),
    (Block(3, 72, 24, 0, 2), Block(3, 88, 24, 0, 1)),
    (Block(5, 96, 40, 24, 2), Block(5, 240, 40, 64, 1), Block(5, 240, 40, 64, 1)),
    (Block(5, 120, 48, 32, 1), Block(5, 144, 48, 40, 1)),
    (Block(5, 288, 96, 72, 2), Block(5, 576, 96, 144, 1), Block(5, 576, 96, 144, 1)),
)
RELU_STAGE_COUNT = 2  # later stages use hard swish


class LayerSpec(NamedTuple):
    """Where timm keeps a convolution."""

    name: str
    normalisation: str | None  # the batch normalisation that follows it
    shape: tuple[int, int, int, int]


def list_layer_specs() -> Iterator[LayerSpec]:
    """Yield the convolutions in the order in which `add_backbone` applies them."""
    channels = STEM_CHANNELS
    yield LayerSpec('conv_stem', 'bn1', (channels, 3, 3, 3))
    for stage_index, stage in enumerate(STAGES):
        for block_index, (side, hidden, output, squeeze, _) in enumerate(stage):
            name = f'blocks.{stage_index}.{block_index}'
            norms = (f'{name}.bn{number}' for number in (1, 2, 3))
            if stage_index:
                yield LayerSpec(f'{name}.conv_pw', next(norms), (hidden, channels, 1, 1))
            yield LayerSpec(f'{name}.conv_dw', next(norms), (hidden, 1, side, side))
            if squeeze:
                yield LayerSpec(f'{name}.se.conv_reduce', None, (squeeze, hidden, 1, 1))
                yield LayerSpec(f'{name}.se.conv_expand', None, (hidden, squeeze, 1, 1))
            projection = 'conv_pwl' if stage_index else 'conv_pw'
            yield LayerSpec(f'{name}.{projection}', next(norms), (output, hidden, 1, 1))
            channels = output
    yield LayerSpec('blocks.5.0.conv', 'blocks.5.0.bn1', (TOP_CHANNELS, channels, 1, 1))


def add_backbone(
    graph: GraphBuilder, backbone: Sequence[Layer], stage_count: int, gates: Sequence[Array] = ()
) -> tuple[list[str], list[str]]:
    """Append `stage_count` stages, and return each stage's output and each gate's.

    Stage 6 is the final 1x1 convolution. A gate depends on the whole image. With constant `gates`
    in its place, a cell's features depend only on its surroundings.
    """
    layers, constant_gates = iter(backbone), iter(gates)

    def convolve(tensor: str, stride: int = 1, is_depthwise: bool = False) -> str:
        layer = next(layers)
        return graph.add_convolution(tensor, layer.weights, layer.bias, stride, is_depthwise)

    def saturate(tensor: str) -> str:
        return graph.add_node('HardSigmoid', tensor, alpha=1 / 6, beta=0.5)

    def activate(tensor: str, is_relu: bool = False) -> str:
        if is_relu:
            return graph.add_node('Relu', tensor)
        return graph.add_node('Mul', tensor, saturate(tensor))

    def project(tensor: str, has_gate: bool) -> str:
        if has_gate and gates:
            _, _, layer = next(layers), next(layers), next(layers)
            weights = layer.weights * next(constant_gates)[:, None, None]
            return graph.add_convolution(tensor, weights, layer.bias)
        if has_gate:
            squeezed = activate(convolve(graph.add_node('GlobalAveragePool', tensor)), True)
            # OpenCV 5 mistakes any product with a HardSigmoid for a hard swish.
            gate_outputs.append(graph.add_node('Relu', saturate(convolve(squeezed))))
            tensor = graph.add_node('Mul', tensor, gate_outputs[-1])
        return convolve(tensor)

    tensor, channels = activate(convolve(INPUT, 2)), STEM_CHANNELS
    outputs: list[str] = []
    gate_outputs: list[str] = []
    for index, stage in enumerate(STAGES[:stage_count]):
        is_relu = index < RELU_STAGE_COUNT
        for block in stage:
            hidden = activate(convolve(tensor), is_relu) if index else tensor
            hidden = activate(convolve(hidden, block.stride, is_depthwise=True), is_relu)
            hidden = project(hidden, block.squeeze_channels > 0)
            is_residual = block.stride == 1 and block.output_channels == channels
            tensor = graph.add_node('Add', tensor, hidden) if is_residual else hidden
            channels = block.output_channels
        outputs.append(tensor)
    if stage_count > len(STAGES):
        outputs.append(activate(convolve(tensor)))
    return outputs, gate_outputs


@kernel
def convert_images(images: Array, height: int, width: int) -> Array:
    """Convert uint8 BGR (n, h, w, 3) to normalised RGB (n, 3, height, width), padded with 0."""
    count, source_height, source_width, _ = images.shape
    tensor = np.zeros((count, 3, height, width), np.float32)
    for index in range(count):
        for y in range(source_height):
            row = images[index, y].reshape(-1)
            for channel in range(3):
                mean, scale = np.float32(PIXEL_MEANS[channel]), np.float32(1 / PIXEL_STDS[channel])
                target = tensor[index, channel, y]
                for x in range(source_width):
                    target[x] = (np.float32(row[3 * x + 2 - channel]) - mean) * scale
    return tensor
