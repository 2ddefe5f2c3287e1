import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file, save_file

from hb_detector import LearnError
from hb_detector.network import graph, pretrained, verifier
from hb_detector.network.backbone import STAGES, add_backbone, convert_images
from hb_detector.network.images import ColourPyramid

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), np.uint8)


def run_reference(tensors, image):
    """MobileNetV3-Small in numpy, on timm's unfolded tensors. Returns each stage's output."""

    def convolve(x, name, norm=None, stride=1):
        weights = tensors[f'{name}.weight']
        pad = weights.shape[-1] // 2
        windows = sliding_window_view(
            np.pad(x, [(0, 0), (pad, pad), (pad, pad)]), weights.shape[2:], (1, 2)
        )
        windows = windows[:, ::stride, ::stride]
        y = np.einsum(
            'chwij,ckij->chw' if name.endswith('dw') else 'chwij,ocij->ohw', windows, weights
        )
        if not norm:
            return y + tensors[f'{name}.bias'][:, None, None]
        keys = 'weight', 'bias', 'running_mean', 'running_var'
        scale, shift, mean, variance = (tensors[f'{norm}.{key}'][:, None, None] for key in keys)
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + shift

    def activate(x, is_relu=False):
        return np.maximum(x, 0) if is_relu else x * np.clip(x + 3, 0, 6) / 6

    x = ((image[..., ::-1] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(
        2, 0, 1
    )
    x, outputs = activate(convolve(x, 'conv_stem', 'bn1', 2)), []
    for i, stage in enumerate(STAGES):
        for j, block in enumerate(stage):
            name, norms = f'blocks.{i}.{j}', iter(f'blocks.{i}.{j}.bn{k}' for k in (1, 2, 3))
            y = activate(convolve(x, f'{name}.conv_pw', next(norms)), i < 2) if i else x
            y = activate(convolve(y, f'{name}.conv_dw', next(norms), block.stride), i < 2)
            if f'{name}.se.conv_reduce.weight' in tensors:
                gate = activate(
                    convolve(y.mean((1, 2), keepdims=True), f'{name}.se.conv_reduce'), True
                )
                y = y * np.clip(convolve(gate, f'{name}.se.conv_expand') + 3, 0, 6) / 6
            y = convolve(y, f'{name}.conv_pwl' if i else f'{name}.conv_pw', next(norms))
            x = x + y if x.shape == y.shape else y
        outputs.append(x)
    return [*outputs, activate(convolve(x, 'blocks.5.0.conv', 'blocks.5.0.bn1'))]


def run_graph(backbone, images, gates=()):
    builder = graph.GraphBuilder()
    outputs, gate_outputs = add_backbone(builder, backbone, 6, gates)
    results = builder.create_session(outputs + gate_outputs)(convert_images(images, 64, 96))
    return results[:6], results[6:]


def test_graph_matches_the_numpy_reference(backbone_path):
    outputs, _ = run_graph(pretrained.load_backbone(backbone_path), IMAGES)
    for actual, expected in zip(
        outputs, run_reference(load_file(backbone_path), IMAGES[1]), strict=True
    ):
        np.testing.assert_allclose(actual[1], expected, atol=0.02 * expected.std())


def test_constant_gates_reproduce_the_image_that_they_were_measured_on(backbone_path):
    backbone = pretrained.load_backbone(backbone_path)
    expected, gates = run_graph(backbone, IMAGES[:1])
    actual, remaining_gates = run_graph(backbone, IMAGES[:1], [gate.ravel() for gate in gates])
    assert not remaining_gates
    np.testing.assert_allclose(actual[-1], expected[-1], atol=1e-3)


def test_unusable_weights_give_the_next_step(backbone_path, tmp_path):
    tensors = load_file(backbone_path)
    save_file({**tensors, 'conv_stem.weight': np.zeros((16, 3, 5, 5), 'f4')}, tmp_path / 'shape')
    save_file({'other': np.zeros(3)}, tmp_path / 'foreign')
    (tmp_path / 'truncated').write_bytes(backbone_path.read_bytes()[:5000])
    for name in ('shape', 'foreign', 'truncated', 'absent'):
        with pytest.raises(LearnError, match=f'{name} as MobileNetV3.*--backbone'):
            pretrained.load_backbone(tmp_path / name)


def test_unreachable_hub_gives_the_next_step(tmp_path, monkeypatch):
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(tmp_path))
    with pytest.raises(LearnError, match=r'Cannot download.*--backbone'):
        pretrained.download_weights()


def test_features_keep_the_meaning_that_saved_weights_rely_on(backbone_path):
    """A change in these values needs a new model format version."""
    backbone, random = pretrained.load_backbone(backbone_path), np.random.default_rng(0)
    pyramid = ColourPyramid(IMAGES[0].repeat(4, 0).repeat(4, 1))
    (transform,) = verifier.compute_crop_transforms(np.array([[150.0, 120, 90, 60]]))
    crop = pyramid.warp(transform, verifier.CROP_SIDE, verifier.CROP_SIDE)
    (features,) = verifier.CropEncoder(backbone).encode(crop[None])
    projections = random.normal(size=(4, len(features))) @ features
    assert projections == pytest.approx([-22.1, -20.4, 2.4, 2.8], abs=0.5)
